"""Reading the JSON report of an earlier benchmark, and detecting regressions against it."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from trtship.benchmarks.report import BenchmarkResult
from trtship.benchmarks.runners import EAGER_PYTORCH
from trtship.bundle import Precision
from trtship.errors import OptionError, summarize_exception

_CREATE_BASELINE = "create a new baseline with: trtship bench BUNDLE -o FILE.json"


@dataclass(frozen=True)
class Baseline:
    path: Path
    results: list[BenchmarkResult]
    hardware: dict[str, str]
    settings: dict[str, Any]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Raises OptionError unless `path` holds the output of `bench -o` with at least one timed trtship backend."""
        try:
            content = json.loads(path.read_bytes())
            results = msgspec.convert(content["rows"], list[BenchmarkResult], str_keys=True)
            if not any(result.is_deployable and result.latency_ms for result in results):
                raise ValueError("'rows' has no timed trtship backend")
            return cls(path, results, dict(content["hardware"]), dict(content["settings"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"missing key {error}" if isinstance(error, KeyError) else summarize_exception(error)
            raise OptionError(
                f"Cannot read baseline {path} as a JSON benchmark report: {cause}.",
                remedy=f"Check the path, or {_CREATE_BASELINE}",
            ) from None

    def check_comparable(self, hardware: Mapping[str, str], settings: Mapping[str, Any], tolerance: float) -> None:
        """Raise OptionError if a run with `hardware` and `settings` differs in its dataset, hardware or timed images.

        An infinite `tolerance` compares only accuracy, so it allows different hardware and timed images.
        """
        if any(result.accuracy is not None for result in self.results):
            if settings["dataset"] is None:
                raise OptionError(
                    f"Baseline {self.path} has accuracy results, but this run has no dataset.",
                    remedy="Pass the baseline's dataset as --data.",
                )
            if self.settings.get("dataset", settings["dataset"]) != settings["dataset"]:
                raise OptionError(
                    f"Baseline {self.path} was evaluated on a different dataset: "
                    f"expected hash {self.settings['dataset']}, got {settings['dataset']}.",
                    remedy=f"Pass the baseline's dataset as --data, or {_CREATE_BASELINE}",
                )
        if math.isinf(tolerance):
            return
        for component in ("cpu", "gpu"):
            if self.hardware.get(component) != hardware.get(component):
                raise OptionError(
                    f"Baseline {self.path} was timed on different hardware: expected {component} "
                    f"{self.hardware.get(component, 'none')!r}, got {hardware.get(component, 'none')!r}.",
                    remedy=f"Pass --tolerance inf to compare only accuracy, or {_CREATE_BASELINE}",
                )
        if self.settings.get("images", settings["images"]) != settings["images"]:
            raise OptionError(
                f"Baseline {self.path} was timed on different images: "
                f"expected hash {self.settings['images']}, got {settings['images']}.",
                remedy=f"Pass the baseline's --images or --data, or {_CREATE_BASELINE}",
            )

    def find_regressions(
        self, results: Sequence[BenchmarkResult], settings: Mapping[str, Any], tolerance: float, max_drop: float
    ) -> Iterator[str]:
        """Yield a message for each baseline result that is missing from `results` or has become worse.

        Accuracy may drop by `max_drop` points. Latency and memory may increase by the fraction `tolerance`.
        """
        results_by_name = {result.name: result for result in results}
        is_same_model = self.settings.get("model") == settings["model"]
        slowdown = self._estimate_machine_slowdown(results_by_name) if is_same_model else 1
        for previous in self.results:
            if previous.backend == EAGER_PYTORCH:
                continue
            # A simulated result is absent from a run that has the real engine, so compare with the engine.
            name_without_remark = f"{previous.backend} {previous.precision}"
            current = results_by_name.get(previous.name) or results_by_name.get(name_without_remark)
            if current is None:
                yield f"{previous.name}: in the baseline, but missing from this run."
                continue
            yield from _find_accuracy_regressions(previous, current, max_drop)
            if previous.is_deployable:
                yield from _find_latency_regressions(previous, current, slowdown * (1 + tolerance))
                yield from _find_memory_regressions(previous, current, 1 + tolerance)

    def _estimate_machine_slowdown(self, results_by_name: Mapping[str, BenchmarkResult]) -> float:
        """Return the ratio of eager PyTorch FP32's current latency to its baseline latency, or 1 if that is larger."""
        name = f"{EAGER_PYTORCH} {Precision.FP32}"
        if name not in results_by_name:
            return 1
        current_ms = results_by_name[name].latency_ms
        return max([1, *(current_ms / previous.latency_ms for previous in self.results if previous.name == name)])


def _find_accuracy_regressions(previous: BenchmarkResult, current: BenchmarkResult, max_drop: float) -> Iterator[str]:
    if previous.accuracy is None or current.accuracy is None:
        return
    if (drop := round(previous.accuracy - current.accuracy, 6)) > max_drop:
        yield (
            f"{previous.name}: accuracy dropped by {drop:.2f} points, "
            f"from {previous.accuracy:.2f} to {current.accuracy:.2f}."
        )


def _find_latency_regressions(previous: BenchmarkResult, current: BenchmarkResult, max_ratio: float) -> Iterator[str]:
    """Report only the smallest batch size that regressed."""
    for batch_size in sorted(previous.end_to_end.keys() & current.end_to_end.keys()):
        previous_ms, current_ms = previous.end_to_end[batch_size].p50_ms, current.end_to_end[batch_size].p50_ms
        if current_ms > previous_ms * max_ratio:
            yield (
                f"{previous.name}: median latency at batch size {batch_size} increased "
                f"from {previous_ms:.2f} ms to {current_ms:.2f} ms."
            )
            return


def _find_memory_regressions(previous: BenchmarkResult, current: BenchmarkResult, max_ratio: float) -> Iterator[str]:
    if previous.memory is None or current.memory is None:
        return
    for device, previous_mib, current_mib in (
        ("host", previous.memory.host_mib, current.memory.host_mib),
        ("GPU", previous.memory.gpu_mib, current.memory.gpu_mib),
    ):
        if previous_mib and current_mib and current_mib > previous_mib * max_ratio:
            yield f"{previous.name}: {device} memory increased from {previous_mib:.0f} MiB to {current_mib:.0f} MiB."

"""The results of a benchmark. The field names are the JSON keys of `bench -o`, which `--baseline` reads back."""

from dataclasses import asdict, dataclass, field
from typing import Any

from trtship.benchmarks.memory import MemoryUsage
from trtship.benchmarks.runners import PYTORCH_BACKENDS
from trtship.bundle import Precision
from trtship.timing import Timing


@dataclass
class BenchmarkResult:
    """The measurements of one backend at one precision.

    Attributes:
        backend: "tensorrt", "onnxruntime" or "openvino"; "pytorch" for the eager baseline; or
            "pytorch in our pipeline" for the PyTorch module between trtship's CUDA preprocessing and NMS.
        precision: The precision of the network.
        device: "cpu" or "cuda:N".
        remark: The execution mode: "" for native execution, "emulated" for FP16 on a CPU, or "simulated" for
            TensorRT's INT8 graph evaluated on the CPU, which is not timed.
        end_to_end: The time from encoded bytes to results, by batch size. Empty for a simulated result.
        network: The time of the network alone, by batch size. Empty for a simulated result.
        speedup: Eager PyTorch FP32's median end-to-end latency at batch size 1, divided by this result's.
            None if either was not timed.
        memory: The memory usage of a process that serves one image. None if it was not measured.
        accuracy: The value of the report's `metric`, from 0 to 100. None if it was not evaluated.
        accuracy_change: `accuracy` minus eager PyTorch FP32's, in points. Unlike an accuracy drop, it is negative
            when worse. None if either was not evaluated.
    """

    backend: str
    precision: Precision
    device: str
    remark: str = ""
    end_to_end: dict[int, Timing] = field(default_factory=dict)
    network: dict[int, Timing] = field(default_factory=dict)
    speedup: float | None = None
    memory: MemoryUsage | None = None
    accuracy: float | None = None
    accuracy_change: float | None = None

    @property
    def name(self) -> str:
        """The backend, the precision and any remark, such as "onnxruntime fp16 (emulated)"."""
        return f"{self.backend} {self.precision}" + (f" ({self.remark})" if self.remark else "")

    @property
    def latency_ms(self) -> float:
        """The median end-to-end latency at batch size 1. Only a timed result has one."""
        return self.end_to_end[1].p50_ms

    @property
    def is_deployable(self) -> bool:
        """Whether a trtship backend ran the precision natively, without emulation or simulation."""
        return not self.remark and self.backend not in PYTORCH_BACKENDS


@dataclass(frozen=True)
class Recommendation:
    """The backend and precision with the lowest latency among those that meet the accuracy budget.

    Attributes:
        backend: The recommended backend, or None if no configuration met the accuracy budget.
        precision: The recommended precision, or None if `backend` is None.
        headline: The recommendation as one sentence.
        reasons: Its latency, throughput and accuracy drop, and why each faster configuration was rejected.
    """

    backend: str | None
    precision: Precision | None
    headline: str
    reasons: list[str]


@dataclass(frozen=True)
class BenchmarkReport:
    """The result of `trtship.bench`.

    Attributes:
        rows: One result for each backend and precision that ran.
        metric: The name of the accuracy metric, such as "top-1" or "mAP50-95". None without `data`.
        scored_images: The number of labelled images that were evaluated, or 0 without `data`.
        recommendation: The backend and precision to serve, with the reasons.
        notes: The configurations that were skipped or only partly measured, with the reasons.
        hardware: Descriptions of the "cpu", the "system" and, if one was used, the "gpu".
        versions: The versions of trtship, Python and the installed libraries, by name.
        settings: "seconds", "batch_sizes" and "timed_images" (a count), and hashes of the "model", the timed
            "images" and the "dataset", which determine whether two runs are comparable.
        regressions: One message for each regression against `baseline`. None without a baseline.
    """

    rows: list[BenchmarkResult]
    metric: str | None
    scored_images: int
    recommendation: Recommendation
    notes: list[str]
    hardware: dict[str, str]
    versions: dict[str, str]
    settings: dict[str, Any]
    regressions: list[str] | None = None

    def to_dict(self) -> dict[str, Any]:
        """Convert the report to the JSON structure that `trtship bench -o` writes and `baseline` reads.

        Returns:
            The attributes by name, as nested dictionaries and lists that `json.dumps` accepts.
        """
        return asdict(self)

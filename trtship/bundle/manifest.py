"""The schema of manifest.json. Format 1 is a subset of it, so both formats parse to the same records."""

import json
import re
from enum import StrEnum
from typing import Any

import msgspec

from trtship.bundle.bindings import EngineBindings
from trtship.bundle.model_spec import ModelSpec
from trtship.bundle.schema import Record
from trtship.errors import UnavailableError

# Readers of format 1 ignore unknown fields, and would pass float32 to an engine whose bindings are float16.
FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"
CALIBRATION_FILE = "calibration.json"
REFERENCE_FILE = "model.reference.npz"

# The file names that trtship manages. Any other file in a bundle's directory is a user file, and is preserved.
BUNDLE_FILE_PATTERN = re.compile(
    r"model(\.(fp16|int8)(\.\w+)?|\.fp32\.no_fp32_gemm)?\.onnx"
    r"|model\.reference\.npz|calibration\.json|engines/\w+\.sm\d+\.\w+\.plan"
)


class Precision(StrEnum):
    FP32 = "fp32"
    FP16 = "fp16"
    INT8 = "int8"


class QuantizationTarget(StrEnum):
    """The backend that a graph was quantized or converted for."""

    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"  # the CPU execution provider
    OPENVINO = "openvino"


class EngineGraph(StrEnum):
    """The variants of a documented TensorRT graph that engines are built from."""

    DEFAULT = "engine"  # float16 inputs and outputs, in the layout that TensorRT computes in
    TURING = "turing"  # DEFAULT with fewer concatenations, which TensorRT-RTX copies on sm75
    NO_FP32_GEMM = "no_fp32_gemm"  # the documented graph without the FP32 GEMMs that TensorRT-RTX lacks on sm75
    FP32_SCALES = "fp32_scales"  # INT8 with FP32 scales and FP32 for all unquantized layers


def get_model_filename(
    precision: Precision, variant: QuantizationTarget | EngineGraph = QuantizationTarget.TENSORRT
) -> str:
    """Return the name of an ONNX graph in a bundle. FP32 has no other variant than `NO_FP32_GEMM`."""
    if precision == Precision.FP32 and variant != EngineGraph.NO_FP32_GEMM:
        return "model.onnx"
    suffix = "" if variant == QuantizationTarget.TENSORRT else f".{variant}"
    return f"model.{precision}{suffix}.onnx"


class Engine(Record, frozen=True):
    """The build parameters of a TensorRT plan. `FileRecord.made_from` identifies its ONNX graph."""

    precision: Precision
    library: str
    version: str
    sm: int  # the compute capability, such as 75
    max_batch: int

    @property
    def file(self) -> str:
        return f"engines/{self.precision}.sm{self.sm}.{self.library}.plan"


class Verification(Record, frozen=True):
    """A comparison of an engine's outputs with the bundle's reference outputs, on one GPU model."""

    hardware: str
    error: float  # relative RMS error


class NetworkTiming(Record, frozen=True):
    """The latency of the network, excluding preprocessing and post-processing."""

    backend: str
    hardware: str
    milliseconds: dict[int, float]  # by batch size


class FileRecord(Record, frozen=True, omit_defaults=True):
    """The manifest entry of one file."""

    sha256: str
    size: int  # in bytes
    made_from: str | None  # the SHA-256 of the file that this one was derived from
    engine: Engine | None
    bindings: EngineBindings | None = None  # of a plan or an engine graph; None means the documented tensors
    error_limit: float | None = None  # the maximum `Verification.error` for plans of this graph or its variants
    verification: Verification | None = None
    timings: tuple[NetworkTiming, ...] = ()


class SourceRecord(Record, frozen=True):
    """The location of the source model. Paths are relative to the bundle."""

    model: str | None  # None for a module that was passed from Python
    weights: str | None


class Verdict(StrEnum):
    """Whether an accuracy check met its budget."""

    MET = "met"
    MISSED = "missed"
    INCONCLUSIVE = "inconclusive"


class AccuracyCheck(Record, frozen=True):
    """The accuracy drop of one precision from FP32 on one backend. A positive drop means lower accuracy.

    Attributes:
        backend: The backend whose graph was checked.
        precision: The precision that was checked.
        ran_on: The library and the hardware that ran the check.
        simulated: Whether the graph was simulated on the CPU because the backend was unavailable.
        metric: The accuracy metric. `fp32`, `budget`, `drop`, `low`, `high` and `estimate` are in its points.
        images: The number of validation images.
        left_out: The number of images that were excluded as duplicates of calibration images.
        fp32: The FP32 accuracy. None if the images have no labels, in which case `drop` is an estimate.
        budget: The maximum allowed drop.
        drop: The FP32 accuracy minus the accuracy of `precision`.
        low: The lower bound of the drop's 95% confidence interval.
        high: The upper bound of the drop's 95% confidence interval.
        estimate: The drop estimated from the outputs, without labels.
        verdict: `met`, `missed` or `inconclusive`.
        images_needed: The image count that would resolve an inconclusive verdict at the same `drop`, or None.
        confidence: The confidence threshold for `scores` and `recall`.
        scores: The sum of the scores above `confidence`, as a ratio to FP32's. None if there are no such scores.
        recall: The recall at `confidence`, as a ratio to FP32's. None if it is undefined.
        agreement: The fraction of confidence that both precisions assign to the same classes or boxes. None if
            neither detects anything.
        refusal: The reason that `precision="auto"` does not select this precision on this backend, or None.
    """

    backend: QuantizationTarget
    precision: Precision
    ran_on: str
    simulated: bool
    metric: str
    images: int
    left_out: int
    fp32: float | None
    budget: float
    drop: float
    low: float
    high: float
    estimate: float
    verdict: Verdict
    images_needed: int | None
    confidence: float
    scores: float | None
    recall: float | None
    agreement: float | None
    refusal: str | None


class Manifest(Record, frozen=True):
    """The contents of manifest.json.

    Attributes:
        description: The model's labels, input and outputs.
        source: The location of the source model.
        files: The hash, size and provenance of each file, by its path relative to the bundle.
        default_precision: The lowest precision that passed the accuracy check on every backend.
        checks: The result of each accuracy check.
        fp32_nodes: The nodes that failed the parity check in FP16, and stay in FP32 in the FP16 and INT8 graphs.
        omitted_precisions: The reason for each precision whose graph failed the parity check and was not written.
    """

    description: ModelSpec
    source: SourceRecord
    files: dict[str, FileRecord] = msgspec.field(default_factory=dict)
    default_precision: Precision = Precision.FP16
    checks: tuple[AccuracyCheck, ...] = ()
    fp32_nodes: tuple[str, ...] = ()
    omitted_precisions: dict[Precision, str] = msgspec.field(default_factory=dict)

    def __post_init__(self) -> None:
        for filename in self.files:
            if not BUNDLE_FILE_PATTERN.fullmatch(filename):
                raise ValueError(f"{filename!r} in `files` is not a valid bundle file name")

    @property
    def engines(self) -> list[Engine]:
        return [record.engine for record in self.files.values() if record.engine]

    @property
    def precisions(self) -> list[Precision]:
        return [precision for precision in Precision if get_model_filename(precision) in self.files]

    def check_not_omitted(self, precision: Precision | None) -> None:
        """Raise UnavailableError, with the recorded reason, if `precision` was omitted from the bundle."""
        if precision in self.omitted_precisions:
            raise UnavailableError(
                f"precision={precision} was omitted from the bundle, which has {', '.join(self.precisions)}. "
                f"{self.omitted_precisions[precision]}",
                remedy="Pass --precision fp32, or omit --precision.",
            )

    def get_bindings(self, filename: str) -> EngineBindings:
        """Return the input and output tensors of the graph or plan `filename`."""
        return self.files[filename].bindings or EngineBindings.from_model_spec(self.description)

    def get_allowed_precisions(self, backend: str, *, on_gpu: bool) -> list[Precision]:
        """Return the precisions that passed the accuracy check on `backend`, lowest first.

        FP16 is included only if `on_gpu`, because it is not faster than FP32 on a CPU.
        """
        candidates = [Precision.INT8, Precision.FP16] if on_gpu else [Precision.INT8]
        return [
            *(precision for precision in candidates if self._is_precision_allowed(backend, precision)),
            Precision.FP32,
        ]

    def find_check(self, backend: str, precision: Precision) -> AccuracyCheck | None:
        """Return the accuracy check of `precision` on `backend`, or None. All backends share one FP16 check."""
        checks = (check for check in self.checks if check.precision == precision)
        return next((check for check in checks if precision == Precision.FP16 or check.backend == backend), None)

    def _is_precision_allowed(self, backend: str, precision: Precision) -> bool:
        if precision in self.omitted_precisions:
            return False
        if check := self.find_check(backend, precision):
            return check.refusal is None
        return precision != Precision.INT8 or self.default_precision == precision

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, "task": self.description.task, **msgspec.to_builtins(self)}
        return json.dumps(content, indent=1, ensure_ascii=False) + "\n"

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Manifest":
        """Convert parsed JSON to a manifest. Raises `msgspec.ValidationError`, which names the invalid field."""
        fields = {name: value for name, value in content.items() if name not in ("format_version", "task")}
        return msgspec.convert(fields, cls, str_keys=True)

"""The accuracy of a benchmark's results, and their accuracy drop against FP32."""

from collections.abc import Sequence
from dataclasses import dataclass

from trtship.benchmarks.report import BenchmarkResult
from trtship.benchmarks.runners import PYTORCH_BACKENDS
from trtship.bundle import Bundle, Manifest, Precision, get_model_filename
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.inference import StreamingModel, predict_all
from trtship.evaluation.scoring import SCORING_OPTIONS, compute_accuracy
from trtship.evaluation.tasks import get_default_max_drop
from trtship.graphs.simulation import create_simulated_model
from trtship.runtime.backends.devices import DeviceKind
from trtship.runtime.backends.execution_config import Backend


@dataclass(frozen=True)
class AccuracyDrop:
    points: float  # positive when worse than FP32
    is_measured: bool  # True if evaluated on this run's dataset, False if taken from the bundle's accuracy check


def measure_accuracy(model: StreamingModel, dataset: Dataset, model_name: str) -> float:
    """Return the task's metric on `dataset`, from 0 to 100. `model_name` labels the progress bar."""
    return compute_accuracy(predict_all(model, dataset.images, SCORING_OPTIONS, f"Evaluating {model_name}"), dataset)


def simulate_tensorrt_int8(
    bundle: Bundle, results: Sequence[BenchmarkResult], dataset: Dataset
) -> BenchmarkResult | None:
    """Evaluate TensorRT's INT8 graph on the CPU. Returns None if `results` has its engine or the bundle has no INT8."""
    has_engine = any((result.backend, result.precision) == (Backend.TENSORRT, Precision.INT8) for result in results)
    if has_engine or Precision.INT8 not in bundle.manifest.precisions:
        return None
    with create_simulated_model(bundle.read(get_model_filename(Precision.INT8)), bundle.manifest.description) as model:
        accuracy = measure_accuracy(model, dataset, "tensorrt int8 (simulated)")
    return BenchmarkResult(Backend.TENSORRT, Precision.INT8, DeviceKind.CPU.value, "simulated", accuracy=accuracy)


def get_accuracy_budget(manifest: Manifest) -> float:
    """Return the maximum accuracy drop in points: that of the bundle's checks, or else the task's default."""
    return manifest.checks[0].budget if manifest.checks else get_default_max_drop(manifest.description.task)


def compute_accuracy_drop(
    result: BenchmarkResult, results: Sequence[BenchmarkResult], manifest: Manifest
) -> AccuracyDrop | None:
    """Return the drop of `result` against the first FP32 in `results`, which is eager PyTorch's if that ran.

    If that result has no accuracy, the drop comes from the bundle's accuracy check. Returns None if it is unknown.
    """
    fp32_accuracy = next((other.accuracy for other in results if other.precision == Precision.FP32), None)
    if fp32_accuracy is not None:
        return None if result.accuracy is None else AccuracyDrop(fp32_accuracy - result.accuracy, is_measured=True)
    if result.precision == Precision.FP32:
        return AccuracyDrop(0, is_measured=False)
    check = None if result.backend in PYTORCH_BACKENDS else manifest.find_check(result.backend, result.precision)
    return AccuracyDrop(check.drop, is_measured=False) if check else None

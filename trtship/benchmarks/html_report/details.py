"""Collecting the measurements that only the HTML report shows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trtship.benchmarks.html_report.disagreements import Disagreement, find_disagreements
from trtship.benchmarks.html_report.layer_profiling import LayerTime, can_profile_layers, profile_layers
from trtship.benchmarks.html_report.stage_timing import time_stages
from trtship.benchmarks.report import BenchmarkResult, Recommendation
from trtship.benchmarks.runners import BenchmarkConfig, BenchmarkRunner
from trtship.benchmarks.tasks import TASKS
from trtship.benchmarks.tasks.base import ScoredBenchmarkTask
from trtship.benchmarks.workload import Workload
from trtship.bundle import Bundle, ModelSpec, Precision, QuantizationTarget
from trtship.bundle.calibration_record import QuantizedGraphRecord
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.inference import predict_all
from trtship.evaluation.metrics.class_report import ThresholdTargets
from trtship.evaluation.report import Evaluation, create_evaluation
from trtship.evaluation.scoring import SCORING_OPTIONS, score_results
from trtship.evaluation.tasks import resolve_confidence_threshold
from trtship.runtime.imaging.decoding import preprocess_image


@dataclass(frozen=True)
class ReportDetails:
    stage_ms: dict[str, list[float]]  # by result name, in the order of `STAGE_NAMES`
    profiled_name: str | None  # the result that `layer_times` describes
    layer_times: list[LayerTime]
    quantization_backend: str  # the backend that `quantized_graph` describes
    quantized_graph: QuantizedGraphRecord | None
    compared_names: list[str]  # the FP32 result, then the lowest-precision result if there is one
    evaluations: list[Evaluation]  # one for each of `compared_names`; empty without a dataset
    disagreements: list[Disagreement]
    compared_image_count: int


def collect_details(
    bundle: Bundle,
    runners: Mapping[BenchmarkConfig, BenchmarkRunner],
    results: Mapping[BenchmarkConfig, BenchmarkResult],
    recommendation: Recommendation,
    workload: Workload,
) -> ReportDetails:
    """Time the stages and layers, and compare FP32 with the lowest precision, preferring the recommended backend."""
    spec, dataset = bundle.manifest.description, workload.dataset
    task = TASKS[spec.task]
    stage_ms = time_stages(
        {results[config].name: runner for config, runner in runners.items()}, workload.timed_images[::2]
    )
    configs = sorted(
        (config for config in runners if not config.uses_pytorch),
        key=lambda config: (config.backend != recommendation.backend, config.precision != recommendation.precision),
    )
    profiled = next(filter(can_profile_layers, configs), None)
    pixels = preprocess_image(workload.timed_images[0], spec.preprocessing)

    reference = _find_config((*configs, *runners), Precision.FP32)
    int8_config = _find_config(configs, Precision.INT8)
    candidate = int8_config or _find_config(configs, Precision.FP16)
    compared = [config for config in (reference, candidate) if config]
    evaluations = [
        _evaluate_runner(runners[config], results[config].name, spec, dataset) for config in compared if dataset
    ]
    disagreements, compared_image_count = list[Disagreement](), 0
    if reference and candidate and isinstance(task, ScoredBenchmarkTask):
        disagreements, compared_image_count = find_disagreements(
            task, runners[reference], runners[candidate], workload.image_paths
        )

    quantization_backend, record = (int8_config or configs[0]).backend, bundle.read_calibration_record()
    return ReportDetails(
        stage_ms=stage_ms,
        profiled_name=results[profiled].name if profiled else None,
        layer_times=profile_layers(bundle, profiled, pixels) if profiled else [],
        quantization_backend=quantization_backend,
        quantized_graph=record.graphs.get(QuantizationTarget(quantization_backend)) if record else None,
        compared_names=[results[config].name for config in compared],
        evaluations=evaluations,
        disagreements=disagreements,
        compared_image_count=compared_image_count,
    )


def _find_config(configs: Iterable[BenchmarkConfig], precision: Precision) -> BenchmarkConfig | None:
    return next((config for config in configs if config.precision == precision), None)


def _evaluate_runner(runner: BenchmarkRunner, name: str, spec: ModelSpec, dataset: Dataset) -> Evaluation:
    scores = score_results(predict_all(runner, dataset.images, SCORING_OPTIONS, f"Evaluating {name}"), dataset)
    targets = ThresholdTargets(resolve_confidence_threshold(spec.task, None))
    return create_evaluation(name, scores, dataset, spec.labels, targets)

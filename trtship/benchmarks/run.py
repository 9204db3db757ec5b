"""`trtship.bench`, which runs each measurement on one bundle and assembles the report."""

import platform
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from trtship import __version__
from trtship.benchmarks.accuracy import get_accuracy_budget, measure_accuracy, simulate_tensorrt_int8
from trtship.benchmarks.baseline import Baseline
from trtship.benchmarks.html_report.details import collect_details
from trtship.benchmarks.latency import LatencyMeasurement, find_slow_configs, measure_latency, measure_slow_latency
from trtship.benchmarks.memory import measure_memory
from trtship.benchmarks.options import validate_baseline_options, validate_report_path, validate_timing_options
from trtship.benchmarks.recommendation import recommend_config
from trtship.benchmarks.report import BenchmarkReport, BenchmarkResult
from trtship.benchmarks.runners import EAGER_PYTORCH, BenchmarkConfig, open_available_runners
from trtship.benchmarks.workload import HASH_LENGTH, Workload
from trtship.bundle import Bundle, Precision, get_model_filename
from trtship.bundle.atomic import write_file
from trtship.errors import UnavailableError
from trtship.evaluation.tasks import get_metric_name
from trtship.export.source_model import SourceModel, load_source_model
from trtship.export.sources.registry import ModelSource
from trtship.extras import get_installed_versions
from trtship.progress import track_iteration
from trtship.runtime.backends.devices import DeviceKind, parse_single_device
from trtship.runtime.cpu import describe_cpu
from trtship.runtime.cuda.driver import describe_gpu, find_local_gpu, get_driver_version
from trtship.types import StrPath


def bench(
    bundle: StrPath,
    *,
    data: StrPath | None = None,
    images: StrPath | None = None,
    model: ModelSource | None = None,
    weights: StrPath | None = None,
    device: str | int = "auto",
    batch_sizes: Sequence[int] = (1, 4, 8),
    seconds: float = 3,
    report: StrPath | None = None,
    baseline: StrPath | None = None,
    tolerance: float = 0.25,
    max_drop: float | None = None,
) -> BenchmarkReport:
    """Benchmark every backend and precision that runs on `device` against eager PyTorch, and recommend one.

    A configuration that cannot run is skipped, with the reason in the report's `notes`. The bundle is not modified.

    Args:
        bundle: The bundle directory.
        data: A labelled dataset on which to evaluate accuracy. It should not contain calibration images.
        images: A directory of images, of which up to 16 are timed. Defaults to the images of `data`, or else to
            the bundled sample images.
        model: The source PyTorch model, in any form that `convert` accepts. Defaults to the one recorded in the
            bundle. A `file.py:factory` is executed only if it is passed here.
        weights: The weights file of `model`. Defaults to the one recorded in the bundle.
        device: "auto" (a GPU if there is one), "cpu", "cuda", "cuda:N" or a GPU index.
        batch_sizes: The batch sizes to time, from 1 to 256. Batch size 1 is always included.
        seconds: The duration of each timing measurement, greater than 0 and at most 3600.
        report: The path of a self-contained HTML report to write. It embeds thumbnails of up to six images.
        baseline: A JSON file written by `trtship bench -o`. Regressions against it are listed in the report's
            `regressions`, and do not raise.
        tolerance: The fraction, from 0 to 2, by which latency or memory may exceed `baseline`. `math.inf` compares
            only accuracy, and accepts a baseline from different hardware.
        max_drop: The maximum accuracy drop against `baseline`, in points. Defaults to the bundle's accuracy budget.

    Returns:
        The latency, throughput, memory and accuracy of each configuration, and the recommendation.

    Raises:
        OptionError: An option is invalid, or `baseline` is unreadable or was measured on different hardware,
            images or labels.
        BundleError: The bundle is missing or corrupt.
        DatasetError: `data` or `images` is missing or invalid, or contains an image that cannot be decoded.
        ExportError: `model` cannot be loaded.
        ParityError: The outputs of the source model do not match the bundle's.
        UnavailableError: No trtship backend can run the bundle on `device`.
        BackendError: A backend failed during a measurement.
        OSError: `report` cannot be written.
    """
    batch_sizes = sorted({1, *batch_sizes})
    validate_timing_options(batch_sizes, seconds)
    validate_baseline_options(baseline, tolerance, max_drop)
    if report is not None:
        validate_report_path(Path(report))
    opened_bundle = Bundle.open(bundle)
    baseline_run = None if baseline is None else Baseline.from_file(Path(baseline))
    manifest, gpu = opened_bundle.manifest, _resolve_gpu(device)
    hardware = _describe_hardware(gpu)
    workload = Workload.from_options(manifest.description, data, images)
    dataset, timed_images = workload.dataset, workload.timed_images
    settings = {
        "seconds": seconds,
        "batch_sizes": batch_sizes,
        "timed_images": len(timed_images),
        "model": manifest.files[get_model_filename(Precision.FP32)].sha256[:HASH_LENGTH],
        **workload.compute_hashes(),
    }
    if baseline_run:
        baseline_run.check_comparable(hardware, settings, tolerance)
    notes, source, details = [], None, None
    try:
        source = load_source_model(opened_bundle, model, weights)
    except UnavailableError as error:
        notes.append(f"Skipped PyTorch: {error}")

    with ExitStack() as stack:
        runners = open_available_runners(opened_bundle, gpu, source.module if source else None, stack, notes)
        results = {config: _create_result(config) for config in runners}
        slow_runners = {config: runners.pop(config) for config in find_slow_configs(runners, timed_images[0], notes)}
        if dataset:
            for config, runner in runners.items():
                results[config].accuracy = measure_accuracy(runner, dataset, str(config))
        latencies = measure_latency(runners, timed_images, batch_sizes, seconds)
        _record_latencies(results, latencies | measure_slow_latency(slow_runners, timed_images))
        rows = list(results.values())
        if dataset and (simulated := simulate_tensorrt_int8(opened_bundle, rows, dataset)):
            rows.append(simulated)
        if eager_result := results.get(BenchmarkConfig(EAGER_PYTORCH, Precision.FP32, gpu)):
            _record_eager_comparison(rows, eager_result)
        recommendation = recommend_config(rows, manifest)
        if report is not None:
            details = collect_details(opened_bundle, runners, results, recommendation, workload)
    _record_memory_usage(results, opened_bundle, source, timed_images[0])

    max_drop = get_accuracy_budget(manifest) if max_drop is None else max_drop
    benchmark_report = BenchmarkReport(
        rows=rows,
        metric=get_metric_name(dataset.task) if dataset else None,
        scored_images=len(dataset.images) if dataset else 0,
        recommendation=recommendation,
        notes=notes,
        hardware=hardware,
        versions={"trtship": __version__, "python": platform.python_version(), **get_installed_versions()},
        settings=settings,
        regressions=list(baseline_run.find_regressions(rows, settings, tolerance, max_drop)) if baseline_run else None,
    )
    if report is not None and details:
        from trtship.benchmarks.html_report.render import render_report  # Matplotlib is slow to import

        latency_samples = {results[config].name: latency.samples for config, latency in latencies.items()}
        write_file(Path(report), render_report(opened_bundle, benchmark_report, details, latency_samples))
    return benchmark_report


def _resolve_gpu(device: str | int) -> int | None:
    """Return the GPU index that `device` selects, or None for the CPU."""
    request = parse_single_device(device)
    return None if request.kind == DeviceKind.AUTO and not find_local_gpu() else next(iter(request.gpus), None)


def _describe_hardware(gpu: int | None) -> dict[str, str]:
    hardware = {"cpu": describe_cpu(), "system": platform.platform()}
    if gpu is not None:
        properties = describe_gpu(gpu)
        # Baselines compare this string, so its format must not change.
        hardware["gpu"] = f"{properties.name}, sm{properties.sm}, driver for CUDA {get_driver_version()}"
    return hardware


def _create_result(config: BenchmarkConfig) -> BenchmarkResult:
    is_emulated = config.execution.emulated and not config.uses_pytorch
    return BenchmarkResult(config.backend, config.precision, config.execution.device, "emulated" if is_emulated else "")


def _record_latencies(
    results: Mapping[BenchmarkConfig, BenchmarkResult], latencies: Mapping[BenchmarkConfig, LatencyMeasurement]
) -> None:
    for config, latency in latencies.items():
        results[config].end_to_end, results[config].network = latency.end_to_end, latency.network


def _record_eager_comparison(results: Sequence[BenchmarkResult], eager_result: BenchmarkResult) -> None:
    for result in results:
        if result.end_to_end:
            result.speedup = eager_result.latency_ms / result.latency_ms
        if result.accuracy is not None and eager_result.accuracy is not None:
            result.accuracy_change = result.accuracy - eager_result.accuracy


def _record_memory_usage(
    results: Mapping[BenchmarkConfig, BenchmarkResult], bundle: Bundle, source: SourceModel | None, image: bytes
) -> None:
    model, weights = (source.name, source.weights) if source else (None, None)
    for config in track_iteration(results, "Measuring memory", len(results)):
        # A module that was passed from Python has no name, so a subprocess cannot load it.
        if model or not config.uses_pytorch:
            results[config].memory = measure_memory(config, bundle, model, weights, image)

"""Timing a backend's precisions against each other, so that `auto` selects INT8 only where it is faster.

A timing is valid for one CPU or GPU model. It is read from the manifest or the cache, or else measured at load time.
"""

import logging
import statistics
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress

import msgspec
import numpy as np

from trtship.bundle import Bundle, BundleWriter, InputSpec, Manifest, Precision, QuantizationTarget, get_model_filename
from trtship.bundle.manifest import NetworkTiming
from trtship.errors import BundleError, UnavailableError
from trtship.runtime.backends.execution_config import Backend, ExecutionConfig
from trtship.runtime.backends.registry import BACKENDS
from trtship.runtime.backends.tensorrt import (
    NO_INT8_KERNELS,
    find_compatible_engine,
    format_int8_remedy,
    lacks_int8_kernels,
)
from trtship.runtime.cache import CacheFile
from trtship.runtime.cpu import get_cpu_model
from trtship.runtime.cuda.driver import describe_gpu
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.pipelines.interface import NetworkPipeline, PreprocessedImage
from trtship.timing import NOISE_RATIO, time_interleaved

log = logging.getLogger(__name__)

TimingsByPrecision = dict[Precision, NetworkTiming]

_DURATION_SECONDS, _ROUND_COUNT = 0.2, 5  # for each precision and batch size


def check_int8_speed(bundle: Bundle, backend: Backend, gpu: int | None) -> None:
    """Raises UnavailableError unless INT8 is faster than the next precision that `auto` would select here."""
    filenames = _find_timed_files(bundle, backend, gpu)
    allowed = bundle.manifest.get_allowed_precisions(backend, on_gpu=gpu is not None)
    filenames = dict([(precision, filenames[precision]) for precision in allowed if precision in filenames][:2])
    if Precision.INT8 not in filenames:
        return
    if gpu is not None and lacks_int8_kernels(find_compatible_engine(bundle, Precision.INT8, gpu)):
        raise UnavailableError(NO_INT8_KERNELS, remedy=format_int8_remedy(bundle))
    if len(filenames) == 2 and (reason := _describe_slow_int8(_get_timings(bundle, backend, gpu, filenames))):
        raise UnavailableError(f"{reason}.", remedy="To use INT8 regardless, set precision to int8.")


def get_recorded_default(manifest: Manifest, backend: str) -> Precision:
    """The precision that `auto` selects on the hardware that the bundle was last built for or timed on."""
    on_gpu = backend == Backend.TENSORRT
    allowed = manifest.get_allowed_precisions(backend, on_gpu=on_gpu)
    if allowed[0] != Precision.INT8:
        return allowed[0]
    compared, fallback = allowed[:2], allowed[1]
    filenames = {precision: get_model_filename(precision, QuantizationTarget(backend)) for precision in compared}
    if on_gpu and manifest.engines:
        filenames = {engine.precision: engine.file for engine in manifest.engines if not lacks_int8_kernels(engine)}
        filenames = {precision: filenames[precision] for precision in compared if precision in filenames}
        if Precision.INT8 not in filenames:
            return fallback
    recorded = [timing for timing in manifest.files[filenames[Precision.INT8]].timings if timing.backend == backend]
    timings = _find_timings(manifest, filenames, backend, recorded[-1].hardware) if recorded else {}
    return fallback if _describe_slow_int8(timings) else Precision.INT8


def record_timings(writer: BundleWriter, backend: Backend, gpu: int | None) -> None:
    """Time every precision that `backend` can run here, and store the results in the manifest."""
    filenames = _find_timed_files(writer, backend, gpu)
    for precision, timing in _measure_timings(writer, backend, gpu, filenames).items():
        recorded, key = writer.manifest.files[filenames[precision]].timings, (timing.backend, timing.hardware)
        retained = (previous for previous in recorded if (previous.backend, previous.hardware) != key)
        writer.update_record(filenames[precision], timings=(*retained, timing))
        log.info("%s %s takes %s", backend, precision, _format_timing(timing.milliseconds))


def _format_timing(milliseconds: Mapping[int, float]) -> str:
    return ", ".join(f"{latency:.3g} ms at batch {batch_size}" for batch_size, latency in milliseconds.items())


def time_networks(
    pipelines: Mapping[Precision, NetworkPipeline], input_spec: InputSpec
) -> dict[Precision, dict[int, float]]:
    """The median milliseconds of each network at batch 1 and at the largest common batch, in interleaved rounds."""
    pixels = np.random.default_rng(0).integers(0, 256, input_spec.image_shape, np.uint8)
    image = PreprocessedImage(pixels, create_identity_transform(input_spec))
    batch_sizes = sorted({1, min(pipeline.max_batch for pipeline in pipelines.values())})
    calls = {
        (precision, size): pipeline.bind_network([image] * size)
        for precision, pipeline in pipelines.items()
        for size in batch_sizes
    }
    samples = time_interleaved(calls, _DURATION_SECONDS, rounds=_ROUND_COUNT)
    return {
        precision: {size: round(1000 * statistics.median(samples[precision, size]), 4) for size in batch_sizes}
        for precision in pipelines
    }


def _describe_slow_int8(timings: TimingsByPrecision) -> str | None:
    """A message if INT8 is not faster than the other precision, by the geometric mean over the batch sizes."""
    baseline = next((precision for precision in timings if precision != Precision.INT8), None)
    if baseline is None or Precision.INT8 not in timings:
        return None
    int8_ms, baseline_ms = timings[Precision.INT8].milliseconds, timings[baseline].milliseconds
    ratios = (int8_ms[batch_size] / baseline_ms[batch_size] for batch_size in int8_ms.keys() & baseline_ms.keys())
    if statistics.geometric_mean(ratios) < NOISE_RATIO:
        return None
    return f"INT8 is no faster than {baseline} here: {_format_timing(int8_ms)}, against {_format_timing(baseline_ms)}"


def _find_timed_files(bundle: Bundle, backend: Backend, gpu: int | None) -> dict[Precision, str]:
    """The file of each precision to time. FP16 is only emulated on a CPU, and on a GPU only TensorRT runs INT8."""
    filenames = {}
    for precision in bundle.manifest.precisions:
        if backend == Backend.TENSORRT:
            with suppress(UnavailableError):
                filenames[precision] = find_compatible_engine(bundle, precision, gpu or 0).file
        elif gpu is None and precision != Precision.FP16:
            filenames[precision] = get_model_filename(precision, QuantizationTarget(backend))
    return filenames


def _describe_hardware(gpu: int | None) -> str:
    return get_cpu_model() if gpu is None else describe_gpu(gpu).name


def _find_timings(
    manifest: Manifest, filenames: Mapping[Precision, str], backend: str, hardware: str
) -> TimingsByPrecision:
    return {
        precision: timing
        for precision, filename in filenames.items()
        for timing in manifest.files[filename].timings
        if (timing.backend, timing.hardware) == (backend, hardware)
    }


def _get_timings(
    bundle: Bundle, backend: Backend, gpu: int | None, filenames: Mapping[Precision, str]
) -> TimingsByPrecision:
    hardware, files = _describe_hardware(gpu), bundle.manifest.files
    if not all(filename in files for filename in filenames.values()):  # opening the pipeline reports the missing file
        return {}
    timings = _find_timings(bundle.manifest, filenames, backend, hardware)
    if len(timings) == len(filenames):
        return timings
    key = " ".join([backend, hardware, *(files[filename].sha256 for filename in filenames.values())])
    cache_file = CacheFile.from_key(key.encode(), ".speed")
    if cached := cache_file.read():
        return msgspec.json.decode(cached, type=TimingsByPrecision)
    timings = _measure_timings(bundle, backend, gpu, filenames)
    if len(timings) == len(filenames):
        cache_file.write(msgspec.json.encode(timings))
    return timings


def _measure_timings(
    bundle: Bundle, backend: Backend, gpu: int | None, filenames: Mapping[Precision, str]
) -> TimingsByPrecision:
    """Omits a precision whose pipeline fails to open. If `auto` selects it, opening it again reports the error."""
    open_pipeline = BACKENDS[backend, gpu is not None]
    with ExitStack() as owner:
        pipelines = {}
        for precision in filenames:
            with suppress(UnavailableError, BundleError):
                pipeline = open_pipeline(bundle, ExecutionConfig(backend, precision, gpu, exact=True))
                pipelines[precision] = owner.enter_context(closing(pipeline))
        latencies = time_networks(pipelines, bundle.manifest.description.preprocessing) if pipelines else {}
    return {precision: NetworkTiming(backend, _describe_hardware(gpu), latencies[precision]) for precision in latencies}

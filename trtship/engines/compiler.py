"""Compiling one ONNX graph into a plan, with either TensorRT library."""

import logging
import re
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from trtship.bundle import Engine, EngineBindings, Precision, TensorFormat
from trtship.errors import BuildError
from trtship.extras import format_install_command
from trtship.runtime.backends.tensorrt_library import TENSORRT, VERBOSE, load_library
from trtship.runtime.cache import CacheFile

log = logging.getLogger(__name__)


def compile_engine(
    onnx: bytes, filename: str, bindings: EngineBindings, engine: Engine, update_progress: Callable[..., None]
) -> bytes:
    """Build the ONNX graph `onnx`, and return the serialized engine. `filename` is used in error messages.

    The build runs on a new thread. On the main thread, KeyboardInterrupt would be raised inside a callback, which
    TensorRT ignores. A new thread also uses GPU 0, regardless of the caller's current device.
    """
    stop_event = threading.Event()
    with ThreadPoolExecutor(1) as worker:
        try:
            monitor = _create_monitor(load_library(engine.library).api, update_progress, stop_event)
            return worker.submit(_build_plan, onnx, filename, bindings, engine, monitor).result()
        finally:
            stop_event.set()


def _build_plan(onnx: bytes, filename: str, bindings: EngineBindings, engine: Engine, monitor: Any) -> bytes:
    tensorrt = load_library(engine.library)
    api, builder = tensorrt.api, tensorrt.create_builder()
    tensorrt.pop_errors()  # with no driver, TensorRT-RTX logs errors here and then works
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, tensorrt.logger)
    if not parser.parse(onnx):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        details = "; ".join(
            f"{error.node_operator()} node {error.node_name()!r}: {error.desc()}" for error in errors[:5]
        )
        raise BuildError(
            f"{tensorrt.name} cannot parse {filename}: {details.rstrip('.')}.",
            remedy="Replace that operator in the model, or use the onnxruntime backend.",
        )
    formats = {binding.name: binding.format for binding in bindings.tensors if binding.format != TensorFormat.LINEAR}
    for tensor in (network.get_input(0), *map(network.get_output, range(network.num_outputs))):
        if tensor.name in formats:
            tensor.allowed_formats = 1 << int(getattr(api.TensorFormat, formats[tensor.name].name))
    config = builder.create_builder_config()
    config.clear_flag(api.BuilderFlag.TF32)  # TF32 would give FP32 layers a 10-bit mantissa on Ampere and later
    # Triton and trtexec use profile 0, so it covers every batch size.
    # For a static shape, TensorRT-RTX expands depthwise weights to their activation's size, which triples a MobileNet's
    # plan. It specializes kernels for the actual shape at run time, so its second profile stays dynamic.
    profiles = [(engine.max_batch, engine.max_batch), (1, 1 if tensorrt.name == TENSORRT else 2)]
    for optimal_size, max_size in profiles if engine.max_batch > 1 else profiles[:1]:
        profile = builder.create_optimization_profile()
        profile.set_shape(bindings.input.name, *((size, *bindings.input.shape) for size in (1, optimal_size, max_size)))
        config.add_optimization_profile(profile)
    if log.isEnabledFor(VERBOSE):  # the log then lists each kernel's tensors
        config.profiling_verbosity = api.ProfilingVerbosity.DETAILED
    config.progress_monitor = monitor

    with (_use_timing_cache if tensorrt.name == TENSORRT else _set_rtx_target)(api, config, engine):
        plan = builder.build_serialized_network(network, config)
        if plan is None:
            details = tensorrt.pop_errors()
            raise BuildError(
                f"{tensorrt.name} cannot build the {engine.precision} engine from {filename}: {details}.",
                remedy=_select_build_remedy(details, engine),
            )
    return bytes(plan)


def _select_build_remedy(details: str, engine: Engine) -> str:
    """Return the remedy for the build errors in `details`."""
    if "for Turing" in details:
        remedy = (
            f"Build on the GPU with TensorRT ({format_install_command('tensorrt')}), or use the onnxruntime backend."
        )
        if "FP32 GEMM" in details and engine.precision == Precision.FP16:
            remedy += " If an earlier release wrote the bundle, convert the model again to add a graph for this GPU."
        return remedy
    if engine.max_batch > 1 and re.search(r"memory|workspace|volume|alloc", details, re.IGNORECASE):
        return f"Pass a --max-batch smaller than {engine.max_batch}."
    return "Run with --verbose for TensorRT's log, or use the onnxruntime backend."


@contextmanager
def _use_timing_cache(api: Any, config: Any, engine: Engine) -> Iterator[None]:
    """Load TensorRT's timing cache, and save it after the build, so that later builds skip known tactic timings."""
    cache_file = CacheFile(f"{engine.library}-{engine.version}-sm{engine.sm}.timings")
    cache = config.create_timing_cache(cache_file.read())
    if cache is None or not config.set_timing_cache(cache, ignore_mismatch=False):  # corrupt, or from another GPU
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, ignore_mismatch=False)
    yield
    if (timings := config.get_timing_cache().serialize()) is not None:
        cache_file.write(bytes(timings))


@contextmanager
def _set_rtx_target(api: Any, config: Any, engine: Engine) -> Iterator[None]:
    """Set the compute capability. TensorRT-RTX does no autotuning, and compiles its kernels when an engine loads."""
    config.set_flag(api.BuilderFlag.REQUIRE_USER_ALLOCATION)  # an engine that allocates cannot be in a CUDA graph
    # A compute capability that is not in the enum gets the default target, which is sm80 and later.
    if capability := api.ComputeCapability.__members__.get(f"SM{engine.sm}"):
        config.num_compute_capabilities = 1
        config.set_compute_capability(capability, 0)
    yield


def _create_monitor(api: Any, update_progress: Callable[..., None], stop_event: threading.Event) -> Any:
    class BuildProgressMonitor(api.IProgressMonitor):  # type: ignore[misc]
        root_phase = ""

        def phase_start(self, name: str, parent: str | None, step_count: int) -> None:
            if not parent:
                self.root_phase = name
                update_progress(total=step_count, completed=0)

        def phase_finish(self, name: str) -> None:
            pass

        def step_complete(self, name: str, index: int) -> bool:
            if name == self.root_phase:
                update_progress(completed=index + 1)
            return not stop_event.is_set()

    return BuildProgressMonitor()

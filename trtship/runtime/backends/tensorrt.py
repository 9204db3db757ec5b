"""TensorRT and TensorRT-RTX engines, as the network of the GPU pipeline."""

import itertools
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from trtship.bundle import Bundle, Engine, EngineBindings, Precision
from trtship.bundle.input_spec import INPUT_NAME
from trtship.errors import BackendError, UnavailableError
from trtship.extras import format_install_command, get_extra_name
from trtship.runtime.backends.execution_config import ExecutionConfig
from trtship.runtime.backends.tensorrt_library import RTX, TURING, list_installed_libraries, load_library
from trtship.runtime.backends.verification import ensure_verified
from trtship.runtime.cache import CacheFile
from trtship.runtime.cuda.driver import DOCTOR_REMEDY, CudaStream, Launcher, check_supported, describe_gpu
from trtship.runtime.cuda.pipeline import CudaPipeline
from trtship.runtime.pipelines.interface import NetworkPipeline

log = logging.getLogger(__name__)

NO_INT8_KERNELS = "TensorRT-RTX has no INT8 kernels for sm75."


def find_compatible_engine(bundle: Bundle, precision: Precision, gpu: int) -> Engine:
    """The bundle's engine for `precision`, the GPU with index `gpu` and the installed libraries.

    Raises UnavailableError if the GPU or its driver is unsupported, or if no engine matches.
    """
    check_supported(gpu_info := describe_gpu(gpu))
    installed_libraries = list_installed_libraries()
    rebuild_remedy = f"Run: {_format_build_command(bundle, precision, gpu)}"
    engines = [engine for engine in bundle.manifest.engines if engine.precision == precision]
    if not engines:
        raise UnavailableError(f"{bundle.path} has no {precision} engine.", remedy=rebuild_remedy)
    gpu_engines = [engine for engine in engines if engine.sm == gpu_info.sm]
    if not gpu_engines:
        raise UnavailableError(
            f"{engines[0].file} was built for sm{engines[0].sm}, but this GPU is sm{gpu_info.sm}.",
            remedy=rebuild_remedy,
        )
    loadable_engines = [engine for name in installed_libraries for engine in gpu_engines if engine.library == name]
    if not loadable_engines:
        engine = gpu_engines[0]
        install_remedy = f"Run: {format_install_command(get_extra_name(engine.library))}"
        raise UnavailableError(
            f"{engine.file} was built with {engine.library}, which is not installed.",
            remedy=rebuild_remedy if installed_libraries else install_remedy,
        )
    engine = loadable_engines[0]
    if engine.version != (version := load_library(engine.library).version):
        raise UnavailableError(
            f"{engine.file} was built with {engine.library} {engine.version}, but {version} is installed.",
            remedy=rebuild_remedy,
        )
    return engine


def _format_build_command(bundle: Bundle, precision: Precision, gpu: int) -> str:
    """`trtship build` targets GPU 0, so another GPU is selected with CUDA_VISIBLE_DEVICES."""
    return f"CUDA_VISIBLE_DEVICES={gpu} " * bool(gpu) + bundle.format_command("build", f"--precision {precision}")


def lacks_int8_kernels(engine: Engine) -> bool:
    """Whether `engine` is INT8 for sm75 on TensorRT-RTX, which applies the Q/DQ rounding but computes in FP16."""
    return (engine.precision, engine.library, engine.sm) == (Precision.INT8, RTX, TURING)


def format_int8_remedy(bundle: Bundle) -> str:
    """The remedy for NO_INT8_KERNELS."""
    return (
        f"For INT8, copy the bundle to the machine with the GPU, and run there: {format_install_command('tensorrt')}. "
        f"Then run: {bundle.format_command('build')}"
    )


def open_pipeline(bundle: Bundle, config: ExecutionConfig) -> NetworkPipeline:
    """Raises UnavailableError if the bundle has no compatible engine, or the engine fails to load or to verify."""
    assert config.gpu is not None
    engine = find_compatible_engine(bundle, config.precision, config.gpu)
    if lacks_int8_kernels(engine):
        log.warning("%s computes in FP16. %s %s", engine.file, NO_INT8_KERNELS, format_int8_remedy(bundle))
    bindings = bundle.manifest.get_bindings(engine.file)
    pipeline = create_pipeline(bundle, engine, bundle.read(engine.file), bindings, config.gpu)
    with ExitStack() as on_error:
        on_error.callback(pipeline.close)
        ensure_verified(pipeline, bundle, engine, config.gpu)
        on_error.pop_all()
    return pipeline


def create_pipeline(
    bundle: Bundle, engine: Engine, plan: bytes, bindings: EngineBindings, gpu: int, profiler: Any = None
) -> CudaPipeline:
    """A pipeline for the serialized engine `plan`. With an IProfiler as `profiler`, runs are synchronous."""
    rebuild_command = f"{_format_build_command(bundle, engine.precision, gpu)} --force"
    shared_engine = TensorRtEngine(engine, plan, bindings, gpu, rebuild_command)
    create_network = partial(TensorRtNetwork, shared_engine, profiler)
    return CudaPipeline(gpu, bundle.manifest.description, bindings, engine.max_batch, create_network)


class TensorRtEngine:
    """The weights and kernels that all execution slots share."""

    def __init__(self, engine: Engine, plan: bytes, bindings: EngineBindings, gpu: int, rebuild_command: str) -> None:
        self.library, self.bindings = load_library(engine.library), bindings
        self._filename, self._plan, self._rebuild_command = engine.file, plan, rebuild_command
        # Compiled kernels are specific to one GPU model.
        self._cache_file = CacheFile.from_key(plan + describe_gpu(gpu).name.encode(), ".kernels")
        self._runtime: Any = None
        self._engine: Any = None
        self._runtime_config: Any = None
        self._runtime_cache: Any = None

    def load_plan(self, owner: ExitStack) -> int:
        """Deserialize the plan on the first call, and return the bytes of activation memory that each slot needs.

        The first call's `owner` releases the engine, since the first slot closes last.
        """
        if self._engine is None:
            self._runtime = self.library.create_runtime()
            self._engine, self._plan = self._runtime.deserialize_cuda_engine(self._plan), b""
            owner.callback(self._release_objects)
            reason = self.library.pop_errors() if self._engine is None else self._find_binding_mismatch()
            if reason:
                raise UnavailableError(
                    f"{self.library.name} cannot load {self._filename}: {reason}.",
                    remedy=f"Run: {self._rebuild_command}",
                )
            if self.library.name == RTX:
                self._configure_rtx()
        return int(self._engine.device_memory_size_v2)

    def create_context(self) -> Any:
        user_managed = self.library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        return self._engine.create_execution_context(self._runtime_config or user_managed)

    def get_profile_index(self, batch_size: int) -> int:
        """Profile 0 takes every batch size, and any profile 1 is tuned for a batch of one."""
        return int(batch_size == 1 and self._engine.num_optimization_profiles > 1)

    def save_kernels(self) -> None:
        """Write TensorRT-RTX's runtime cache of JIT-compiled kernels to disk."""
        if (kernels := self._runtime_cache.serialize()) is not None:
            self._cache_file.write(bytes(kernels))

    def _find_binding_mismatch(self) -> str | None:
        """The kernels read and write raw memory, so a tensor of another type or layout would give wrong results."""
        api, engine = self.library.api, self._engine
        for binding, profile in itertools.product(self.bindings.tensors, range(engine.num_optimization_profiles)):
            dtype, layout = engine.get_tensor_dtype(binding.name), engine.get_tensor_format(binding.name, profile)
            if (dtype, layout) != (getattr(api, binding.dtype), getattr(api.TensorFormat, binding.format.name)):
                return f"the tensor {binding.name!r} is {dtype} {layout}; expected {binding.dtype} {binding.format}"
        return None

    def _configure_rtx(self) -> None:
        api = self.library.api
        self._runtime_config = self._engine.create_runtime_config()
        self._runtime_config.set_execution_context_allocation_strategy(
            api.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        # The default strategy runs slow fallback kernels while it compiles, and a CUDA graph would capture those.
        self._runtime_config.dynamic_shapes_kernel_specialization_strategy = (
            api.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        self._runtime_cache = self._runtime_config.create_runtime_cache()
        if cached := self._cache_file.read():
            self._runtime_cache.deserialize(cached)  # TensorRT ignores a cache from another GPU or driver
        self._runtime_config.set_runtime_cache(self._runtime_cache)

    def _release_objects(self) -> None:
        """TensorRT's objects must be destroyed before those that created them, and before the CUDA context."""
        self._runtime_config = self._runtime_cache = None
        self._engine = None
        self._runtime = None


class TensorRtNetwork:
    """One slot's execution contexts: one for each batch size, because a captured graph depends on its context's state.

    They all run on one stream, so they share their activation memory.
    """

    def __init__(
        self, engine: TensorRtEngine, profiler: Any, stream: CudaStream, addresses: Mapping[str, int], owner: ExitStack
    ) -> None:
        self._engine, self._library, self._profiler = engine, engine.library, profiler
        self._stream, self._addresses = stream, addresses
        self._activation_size = engine.load_plan(owner)
        self._activations = stream.context.allocate_device(self._activation_size, owner)
        self._contexts: dict[int, Any] = {}
        owner.callback(self._contexts.clear)
        # TensorRT-RTX compiles for the GPU here. A failure must come from `load`, not from `predict`.
        self._get_context(1, UnavailableError)

    def enqueue(self, batch_size: int) -> None:
        if not self._get_context(batch_size, BackendError).execute_async_v3(self._stream.handle):
            raise BackendError(f"execute_async_v3 failed: {self._library.pop_errors()}.", remedy=DOCTOR_REMEDY)

    def capture_graph(self, batch_size: int, enqueue: Launcher, owner: ExitStack) -> Launcher:
        if self._library.name == RTX:
            self._engine.save_kernels()
            if not self._contexts[batch_size].is_stream_capturable(self._stream.handle):
                return enqueue
        try:
            return self._stream.capture_graph(enqueue, owner)
        except BackendError as error:  # loops and data-dependent shapes cannot be captured
            log.warning(
                "CUDA graph capture failed for batch size %d, so its kernels launch one by one. %s", batch_size, error
            )
            return enqueue

    def _get_context(self, batch_size: int, error_type: type[BackendError]) -> Any:
        if batch_size not in self._contexts:
            context, profile = self._engine.create_context(), self._engine.get_profile_index(batch_size)
            if not (
                context is not None
                and (not profile or context.set_optimization_profile_async(profile, self._stream.handle))
                and context.set_input_shape(INPUT_NAME, (batch_size, *self._engine.bindings.input.shape))
                and all(context.set_tensor_address(name, address) for name, address in self._addresses.items())
            ):
                del context  # the traceback would keep it alive after its engine is destroyed
                raise error_type(
                    f"Cannot create an execution context for batch size {batch_size}: {self._library.pop_errors()}.",
                    remedy=DOCTOR_REMEDY,
                )
            context.set_device_memory(self._activations, self._activation_size)
            if self._profiler:
                context.profiler = self._profiler
            self._contexts[batch_size] = context
        return self._contexts[batch_size]

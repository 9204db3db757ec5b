"""The ONNX Runtime backend, with the CUDA or the CPU execution provider."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

import numpy as np

from trtship.bundle import Bundle, ModelSpec, Precision, QuantizationTarget, get_model_filename
from trtship.bundle.input_spec import INPUT_NAME
from trtship.errors import BackendError, UnavailableError, summarize_exception
from trtship.extras import format_install_command, import_optional
from trtship.runtime.backends.execution_config import ExecutionConfig
from trtship.runtime.cpu import get_cpu_stream_count, get_usable_core_count, has_saturating_int8
from trtship.runtime.cuda.driver import DOCTOR_REMEDY, describe_gpu
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.imaging.preprocessing import Shape, normalize_pixels
from trtship.runtime.pipelines.host import HostPipeline
from trtship.runtime.pipelines.interface import NetworkPipeline
from trtship.types import Float32Array

_CUDA_PROVIDER = "CUDAExecutionProvider"
GPU_MAX_BATCH = 8


def create_session_options(concurrency: int = 1) -> Any:
    """Options for a session on which `concurrency` threads call `run`. They share its intra-op thread pool."""
    options = import_optional("onnxruntime").SessionOptions()
    options.log_severity_level = 4  # fatal only, since errors are also raised as exceptions
    options.intra_op_num_threads = get_usable_core_count() - concurrency + 1
    if has_saturating_int8():  # the non-saturating kernels take twice as long, so enable them only here
        options.add_session_config_entry("session.x64quantprecision", "1")
    # Threads that spin after a run would compete with image decoding for the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def create_cpu_session(model: bytes, options: Any = None) -> Any:
    """A CPU InferenceSession for the ONNX graph `model`. `options` defaults to `create_session_options()`."""
    ort = import_optional("onnxruntime")
    # This optimizer would quantize an excluded layer between two INT8 layers, with a per-tensor weight scale.
    disabled_optimizers = ["WeightBiasQuantization"]
    return ort.InferenceSession(
        model, options or create_session_options(), ["CPUExecutionProvider"], disabled_optimizers=disabled_optimizers
    )


def has_cuda_provider() -> bool:
    return _CUDA_PROVIDER in import_optional("onnxruntime").get_available_providers()


def create_cuda_session(model: bytes, gpu: int) -> Any:
    """An InferenceSession on the GPU with index `gpu`. Raises UnavailableError instead of falling back to the CPU."""
    ort = import_optional("onnxruntime")
    with redirect_stdout(sys.stderr):  # preload_dlls prints warnings, and stdout is reserved for results
        ort.preload_dlls()
    # The default, EXHAUSTIVE, benchmarks every convolution whenever the batch size changes, which it does constantly.
    providers = [(_CUDA_PROVIDER, {"device_id": gpu, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"})]
    try:
        session = ort.InferenceSession(model, create_session_options(), providers=providers, enable_fallback=False)
    except Exception as error:
        raise UnavailableError(
            f"The CUDA provider failed to initialize: {summarize_exception(error)}.", remedy=DOCTOR_REMEDY
        ) from error
    if _CUDA_PROVIDER not in session.get_providers():  # ONNX Runtime falls back to the CPU, and only logs it
        raise UnavailableError(
            "The CUDA provider cannot load the CUDA and cuDNN libraries.",
            remedy=f"Run: {format_install_command('gpu')}",
        )
    return session


def check_cuda_convolution(gpu: int) -> None:
    """Raises UnavailableError unless a convolution concurrency on `gpu`.

    ONNX Runtime 1.28 and later create a session without cuDNN, and fail only at its first convolution.
    """
    session, ones = create_cuda_session(build_convolution_model(), gpu), np.ones((1, 1, 3, 3), np.float32)
    try:
        session.run(None, {"x": ones, "w": ones})
    except Exception as error:
        raise UnavailableError(
            f"The CUDA provider cannot run a convolution, which needs cuDNN: {summarize_exception(error)}.",
            remedy=f"Run: {format_install_command('gpu')}",
        ) from error


def build_convolution_model() -> bytes:
    """The ONNX model `y = Conv(x, w)`. The runtime has no onnx package, so this uses onnx.proto's field numbers."""

    def encode_field(number: int, *parts: bytes) -> bytes:
        return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)  # length-delimited, under 128 bytes

    float_tensor = encode_field(2, encode_field(1, b"\x08\x01"))  # type.tensor_type.elem_type = FLOAT
    node = encode_field(1, *map(encode_field, (1, 1, 2, 4), (b"x", b"w", b"y", b"Conv")))
    inputs_and_output = ((11, b"x"), (11, b"w"), (12, b"y"))
    values = [encode_field(number, encode_field(1, name), float_tensor) for number, name in inputs_and_output]
    # ir_version = 10, graph, opset_import.version = 20
    return b"\x08\x0a" + encode_field(7, node, encode_field(2, b"probe"), *values) + encode_field(8, b"\x10\x14")


class OnnxRuntimeNetwork:
    """A `HostNetwork` that normalizes its input in NumPy, and concurrency `session`."""

    def __init__(self, session: Any, spec: ModelSpec) -> None:
        self.session = session
        self._input_spec = spec.preprocessing

    def bind_input(self, pixels: Pixels) -> Callable[[], list[Float32Array]]:
        feed = {INPUT_NAME: normalize_pixels(pixels, self._input_spec)}
        return lambda: self.session.run(None, feed)


def open_pipeline(bundle: Bundle, config: ExecutionConfig) -> NetworkPipeline:
    """Raises UnavailableError if ONNX Runtime is not installed, or cannot run `config` on this machine."""
    if config.gpu is None:
        return _open_cpu_pipeline(bundle, config.precision)
    return _open_cuda_pipeline(bundle, config.precision, config.gpu)


def _open_cpu_pipeline(bundle: Bundle, precision: Precision) -> NetworkPipeline:
    import_optional("onnxruntime")
    filename, spec = get_model_filename(precision, QuantizationTarget.ONNXRUNTIME), bundle.manifest.description
    content, max_concurrency = bundle.read(filename), get_cpu_stream_count()

    def create_networks(_: Shape, count: int) -> list[OnnxRuntimeNetwork]:
        return [OnnxRuntimeNetwork(create_cpu_session(content, create_session_options(count)), spec)] * count

    try:
        return HostPipeline(create_networks, spec, max_concurrency=max_concurrency)
    except Exception as error:
        raise BackendError(
            f"ONNX Runtime cannot load {filename}: {summarize_exception(error)}.",
            remedy="Run: pip install -U onnxruntime",
        ) from error


def _open_cuda_pipeline(bundle: Bundle, precision: Precision, gpu: int) -> NetworkPipeline:
    if not find_spec("onnxruntime"):
        raise UnavailableError(
            "The package onnxruntime-gpu is not installed.", remedy=f"Run: {format_install_command('gpu')}"
        )
    if not has_cuda_provider():
        raise UnavailableError(
            "The installed ONNX Runtime has no CUDA provider.",
            remedy=f"Run: pip uninstall onnxruntime && {format_install_command('gpu')}",
        )
    if precision == Precision.INT8:
        raise UnavailableError(
            "ONNX Runtime's CUDA provider computes INT8 graphs in floating point.",
            remedy="Use the tensorrt backend, fp16, or the CPU.",
        )
    describe_gpu(gpu)  # raises if the GPU does not exist
    check_cuda_convolution(gpu)
    spec = bundle.manifest.description
    network = OnnxRuntimeNetwork(create_cuda_session(bundle.read(get_model_filename(precision)), gpu), spec)
    # With two concurrent batches, one does its preprocessing and NMS while the other uses the GPU.
    return HostPipeline(lambda _, count: [network] * count, spec, max_concurrency=2, max_batch=GPU_MAX_BATCH)

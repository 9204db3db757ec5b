"""The OpenVINO backend, on the CPU."""

import math
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np

from trtship.bundle import Bundle, ModelSpec, Precision, QuantizationTarget, Resize, get_model_filename
from trtship.bundle.store import compute_sha256
from trtship.errors import UnavailableError, summarize_exception
from trtship.extras import import_optional
from trtship.runtime.backends.execution_config import ExecutionConfig
from trtship.runtime.cache import CacheFile
from trtship.runtime.cpu import describe_cpu, get_core_limit, get_cpu_stream_count, has_saturating_int8
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.imaging.preprocessing import Shape, get_rectangular_shapes
from trtship.runtime.pipelines.host import HostPipeline
from trtship.runtime.pipelines.interface import NetworkPipeline
from trtship.runtime.postprocess import get_postprocessor_type
from trtship.types import Float32Array

_TELEMETRY_MODULE = "openvino_telemetry"
# By default, OpenVINO computes FP32 graphs in bfloat16 on CPUs that support it, and pins its threads to cores, which
# the decoding threads and the application also need.
_DEFAULT_PROPERTIES = {"INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
# Prefixes of the operators that may have a global receptive field, so that trimming would change all their outputs.
_GLOBAL_OP_PREFIXES = ("Adaptive", "GroupNormalization", "MatMul", "MVN", "Reduce", "Roll", "Softmax")
_CACHE_VERSION = 1  # increment it whenever `_compile_model` changes its result
_MAX_TRIMMED_GRAPH_BYTES = 32 << 20  # each compiled shape holds a copy of the weights
_MIN_TRIMMED_INPUT_SIZE = 640  # in pixels; at 320, trimming lowers YOLOv5n's mAP by about 0.3 points


def import_openvino() -> Any:
    """Import `openvino` with its telemetry package hidden, since the import otherwise sends a usage event."""
    if "openvino" in sys.modules or _TELEMETRY_MODULE in sys.modules:
        return import_optional("openvino")
    sys.modules[_TELEMETRY_MODULE] = None  # type: ignore[assignment]
    try:
        return import_optional("openvino")
    finally:
        del sys.modules[_TELEMETRY_MODULE]


@cache
def _get_core() -> Any:
    """The process's only `openvino.Core`, which is never destroyed.

    Each Core's CPU plugin installs an alternate signal stack, and restores the previous one on destruction. Destroying
    Cores out of LIFO order leaves a freed stack installed, and the next signal, such as SIGINT, crashes the process.
    """
    return import_openvino().Core()


class OpenVinoNetwork:
    """One infer request of the compiled model `compiled`."""

    def __init__(self, compiled: Any) -> None:
        self.compiled_model = compiled
        self._request = compiled.create_infer_request()

    def bind_input(self, pixels: Pixels) -> Callable[[], list[Float32Array]]:
        shared_input = np.require(pixels, requirements=["C", "W"])

        def run_network() -> list[Float32Array]:
            return list(self._request.infer(shared_input, share_inputs=True, share_outputs=True).values())

        return run_network


class _SharedOutputNetwork(OpenVinoNetwork):
    """An infer request that writes to the calling thread's `output_buffers`, which all input shapes share.

    Separate outputs for each request and shape would take 200 MB for YOLOv5n on two cores.
    """

    def __init__(self, compiled: Any, output_buffers: threading.local) -> None:
        super().__init__(compiled)
        self._output_buffers, self._tensor_type = output_buffers, import_openvino().Tensor
        self._output_shapes = [tuple(output.shape) for output in compiled.outputs]

    def bind_input(self, pixels: Pixels) -> Callable[[], list[Float32Array]]:
        buffers = vars(self._output_buffers)
        for index, shape in enumerate(self._output_shapes):
            if len(buffers.get(key := str(index), ())) < (size := math.prod(shape)):
                buffers[key] = np.empty(size, np.float32)
            output = buffers[key][:size].reshape(shape)
            self._request.set_output_tensor(index, self._tensor_type(output, shared_memory=True))
        return super().bind_input(pixels)


class OpenVinoGraph:
    """An ONNX graph that is compiled once per input shape: YOLOv5n takes 30% less time with a static shape.

    `shapes` lists the rectangular inputs that a letterbox may be trimmed to. It is empty if `exact` is set.
    """

    def __init__(self, content: bytes, spec: ModelSpec, *, exact: bool) -> None:
        self._openvino, self._core = import_openvino(), _get_core()
        self._content, self._input_spec = content, spec.preprocessing
        self._output_buffers = threading.local()
        self.shapes = [] if exact else self._find_trimmed_shapes(spec)

    def compile_networks(self, shape: Shape, request_count: int, **extra_properties: Any) -> list[OpenVinoNetwork]:
        """Compile for inputs of `shape`, and return `request_count` networks that can run concurrently."""
        stream_count = min(request_count, get_cpu_stream_count())
        properties = {**_DEFAULT_PROPERTIES, **extra_properties, "NUM_STREAMS": stream_count}
        if core_limit := get_core_limit():
            properties["INFERENCE_NUM_THREADS"] = core_limit
        compiled = (self._load_or_compile_model if self.shapes else self._compile_model)(shape, properties)
        if request_count == 1 or not self.shapes:
            return [OpenVinoNetwork(compiled) for _ in range(request_count)]
        return [_SharedOutputNetwork(compiled, self._output_buffers) for _ in range(request_count)]

    def _load_or_compile_model(self, shape: Shape, properties: dict[str, Any]) -> Any:
        """`_compile_model` with an on-disk cache. Importing a compiled model takes a fifth of the compile time."""
        model_key = (compute_sha256(self._content), self._input_spec, shape, properties)
        environment_key = (_CACHE_VERSION, self._openvino.get_version(), describe_cpu())
        cache_file = CacheFile.from_key(repr((model_key, environment_key)).encode(), ".openvino")
        if cached := cache_file.read():
            with suppress(RuntimeError):  # a machine with another instruction set wrote it to a shared cache directory
                return self._core.import_model(cached, "CPU", properties)
        compiled = self._compile_model(shape, properties)
        cache_file.write(compiled.export_model().getvalue())
        return compiled

    def _compile_model(self, shape: Shape, properties: dict[str, Any]) -> Any:
        ov, input_spec = self._openvino, self._input_spec
        model = self._core.read_model(self._content)
        model.reshape([1, input_spec.channels, *shape])
        # The compiled model takes uint8 NHWC pixels, and does the normalization and the layout conversion itself.
        processor = ov.preprocess.PrePostProcessor(model)
        processor.input().tensor().set_element_type(ov.Type.u8).set_layout(ov.Layout("NHWC"))
        processor.input().model().set_layout(ov.Layout("NCHW"))
        steps = processor.input().preprocess().convert_element_type(ov.Type.f32)
        steps.mean([255 * mean for mean in input_spec.mean]).scale([255 * std for std in input_spec.std])
        return self._core.compile_model(processor.build(), "CPU", properties)

    def _find_trimmed_shapes(self, spec: ModelSpec) -> list[Shape]:
        """Empty unless the graph is small, letterboxed, resizable and fully convolutional, with a grid head."""
        head, input_spec = get_postprocessor_type(spec).get_grid_head(spec), self._input_spec
        if head is None or input_spec.resize != Resize.LETTERBOX or len(self._content) > _MAX_TRIMMED_GRAPH_BYTES:
            return []
        if input_spec.height != input_spec.width or input_spec.width < _MIN_TRIMMED_INPUT_SIZE:
            return []
        shapes = get_rectangular_shapes(input_spec.width, max(head.strides))
        model = self._core.read_model(self._content)
        if not shapes or any(op.get_type_name().startswith(_GLOBAL_OP_PREFIXES) for op in model.get_ops()):
            return []
        # The probe shape trims both axes, so that a size that is constant along either one is detected.
        height, width = min(shapes)[0], max(width for _, width in shapes if width < input_spec.width)
        try:
            model.reshape([1, input_spec.channels, height, width])
        except RuntimeError:  # the graph has constants that depend on the input size
            return []
        expected_grids = [(height // stride, width // stride) for stride in head.strides]
        spatial_axes = slice(1, 3) if head.channels_last else slice(2, 4)
        return shapes if [tuple(output.shape)[spatial_axes] for output in model.outputs] == expected_grids else []


def create_openvino_pipeline(content: bytes, spec: ModelSpec, *, exact: bool) -> NetworkPipeline:
    """A pipeline for the ONNX graph `content`. Raises RuntimeError if OpenVINO cannot compile it."""
    graph, stream_count = OpenVinoGraph(content, spec, exact=exact), get_cpu_stream_count()
    # With more infer requests than streams, no stream idles between images. That raises YOLOv5n's throughput by 10%.
    max_concurrency = stream_count * 3 // 2 + 1 if stream_count > 1 else 1
    return HostPipeline(graph.compile_networks, spec, max_concurrency=max_concurrency, shapes=graph.shapes)


def run_graph_once(content: bytes, batch: Float32Array) -> list[Float32Array]:
    """Compile the ONNX graph `content`, and return its outputs for the normalized `batch`."""
    core = _get_core()
    model = core.read_model(content)
    model.reshape(list(batch.shape))
    return list(core.compile_model(model, "CPU", _DEFAULT_PROPERTIES)(batch).values())


def open_pipeline(bundle: Bundle, config: ExecutionConfig) -> NetworkPipeline:
    """Raises UnavailableError if OpenVINO is not installed, or cannot run `config.precision` on this CPU."""
    if config.precision == Precision.FP16:
        raise UnavailableError(
            "The openvino backend does not support precision=fp16: it would compute the graph in another precision.",
            remedy="Use fp32 or int8, or the onnxruntime backend, which emulates FP16.",
        )
    import_openvino()
    if config.precision == Precision.INT8 and has_saturating_int8() and bundle.is_prequantized():
        raise UnavailableError(
            "This CPU has no VNNI, so OpenVINO's 16-bit sums would saturate with a prequantized model's INT8 scales.",
            remedy="Use fp32, or the onnxruntime backend.",
        )
    filename = get_model_filename(config.precision, QuantizationTarget.OPENVINO)
    try:
        return create_openvino_pipeline(bundle.read(filename), bundle.manifest.description, exact=config.exact)
    except RuntimeError as error:
        cause = summarize_exception(RuntimeError(str(error).strip().splitlines()[-1]))
        raise UnavailableError(
            f"OpenVINO cannot compile {filename}: {cause}.", remedy="Use another backend."
        ) from error

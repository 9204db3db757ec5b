"""Per-layer times from each backend's profiler."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trtship.benchmarks.runners import BenchmarkConfig
from trtship.bundle import Bundle, Precision, QuantizationTarget, get_model_filename
from trtship.bundle.input_spec import INPUT_NAME
from trtship.graphs.editing import WEIGHTED_OPS, get_layer_name, get_name, parse_model
from trtship.runtime.backends import onnxruntime, openvino, tensorrt
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.tensorrt_library import load_library
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.imaging.preprocessing import create_identity_transform, normalize_pixels
from trtship.runtime.pipelines.interface import PreprocessedImage

_RUN_COUNT = 20
# OpenVINO reports only a mean, so it needs more runs to dilute the cold first one.
_OPENVINO_RUN_COUNT = 10 * _RUN_COUNT
_ACTIVATION_OPS = ("Relu", "Sigmoid", "Mul", "Clip", "HardSwish")


class LayerTime(NamedTuple):
    name: str
    operator: str  # empty for TensorRT, whose profiler does not report it
    ms: float


def can_profile_layers(config: BenchmarkConfig) -> bool:
    return (config.backend, config.gpu is not None) in _PROFILERS


def profile_layers(bundle: Bundle, config: BenchmarkConfig, pixels: Pixels) -> list[LayerTime]:
    """Return the median time of each fused layer on the resized image `pixels`, slowest first.

    A layer has its PyTorch module name if the backend's name for it starts with an ONNX node or tensor name.
    """
    samples = defaultdict[tuple[str, str], list[float]](list)
    for name, operator, ms in _PROFILERS[config.backend, config.gpu is not None](bundle, config, pixels):
        samples[name, operator].append(ms)
    module_names = _map_onnx_names_to_modules(bundle)
    layers = [
        LayerTime(_find_module_name(name, module_names), operator, float(np.median(durations)))
        for (name, operator), durations in samples.items()
    ]
    return sorted((layer for layer in layers if layer.ms), key=lambda layer: -layer.ms)


def _map_onnx_names_to_modules(bundle: Bundle) -> dict[str, str]:
    """Map each node's name and first output name to its PyTorch module's name.

    A backend may name a fused layer after its activation, so an activation takes the name of the layer that feeds it.
    """
    module_names: dict[str, str] = {}
    for node in parse_model(bundle.read(get_model_filename(Precision.FP32))).graph:
        producer_names = {module_names[get_name(producer)] for producer in node.predecessors()}
        if node.op_type in _ACTIVATION_OPS and len(producer_names) == 1:
            module_name = producer_names.pop()
        else:
            module_name = get_layer_name(node) if node.op_type in WEIGHTED_OPS else get_name(node)
        module_names |= dict.fromkeys([get_name(node), get_name(node.outputs[0])], module_name)
    return module_names


def _find_module_name(layer_name: str, module_names: Mapping[str, str]) -> str:
    """Look up the longest ONNX name that is a prefix of `layer_name`. Returns `layer_name` if there is none."""
    prefix = max((onnx_name for onnx_name in module_names if layer_name.startswith(onnx_name)), key=len, default="")
    return module_names.get(prefix, layer_name)


def _profile_openvino(bundle: Bundle, config: BenchmarkConfig, pixels: Pixels) -> Iterator[LayerTime]:
    serialized_model = bundle.read(get_model_filename(config.precision, QuantizationTarget.OPENVINO))
    graph = openvino.OpenVinoGraph(serialized_model, bundle.manifest.description, exact=True)
    height, width = pixels.shape[:2]
    request = graph.compile_networks((height, width), 1, PERF_COUNT=True)[0].compiled_model.create_infer_request()
    for _ in range(_OPENVINO_RUN_COUNT):
        request.infer(pixels[None].copy())
    for counter in request.profiling_info:
        yield LayerTime(counter.node_name, counter.node_type, 1000 * counter.real_time.total_seconds())


def _profile_onnxruntime(bundle: Bundle, config: BenchmarkConfig, pixels: Pixels) -> Iterator[LayerTime]:
    serialized_model = bundle.read(get_model_filename(config.precision, QuantizationTarget.ONNXRUNTIME))
    batch = normalize_pixels(pixels[None], bundle.manifest.description.preprocessing)
    with tempfile.TemporaryDirectory() as profile_directory:
        options = onnxruntime.create_session_options()
        options.enable_profiling, options.profile_file_prefix = True, f"{profile_directory}/profile"
        session = onnxruntime.create_cpu_session(serialized_model, options)
        for _ in range(_RUN_COUNT):
            session.run(None, {INPUT_NAME: batch})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    for event in events:
        if event["name"].endswith("_kernel_time"):
            yield LayerTime(event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["dur"] / 1000)


def _profile_tensorrt(bundle: Bundle, config: BenchmarkConfig, pixels: Pixels) -> Iterator[LayerTime]:
    assert config.gpu is not None
    engine, samples = tensorrt.find_compatible_engine(bundle, config.precision, config.gpu), list[LayerTime]()
    profiler_base: Any = load_library(engine.library).api.IProfiler

    class LayerTimeProfiler(profiler_base):  # type: ignore[misc]
        def report_layer_time(self, name: str, ms: float) -> None:
            samples.append(LayerTime(name, "", ms))

    plan, bindings = bundle.read(engine.file), bundle.manifest.get_bindings(engine.file)
    image = PreprocessedImage(pixels, create_identity_transform(bundle.manifest.description.preprocessing))
    with closing(tensorrt.create_pipeline(bundle, engine, plan, bindings, config.gpu, LayerTimeProfiler())) as pipeline:
        for _ in range(_RUN_COUNT):
            pipeline.compute_raw_outputs([image])
    return iter(samples)


# Keyed by backend and whether it runs on a GPU. ONNX Runtime's CUDA provider is absent: it times only kernel launches.
_PROFILERS: dict[tuple[str, bool], Callable[[Bundle, BenchmarkConfig, Pixels], Iterator[LayerTime]]] = {
    (Backend.TENSORRT, True): _profile_tensorrt,
    (Backend.ONNXRUNTIME, False): _profile_onnxruntime,
    (Backend.OPENVINO, False): _profile_openvino,
}

"""Loads a graph for an accuracy check: on its target backend if that is available, and otherwise in simulation."""

from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from trtship.bundle import Bundle, ModelSpec, Precision, QuantizationTarget, get_model_filename
from trtship.errors import UnavailableError
from trtship.extras import get_installed_versions
from trtship.graphs.simulation import create_host_model, create_session_model, create_simulated_model
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.onnxruntime import create_cpu_session
from trtship.runtime.backends.openvino import create_openvino_pipeline
from trtship.runtime.backends.tensorrt import find_compatible_engine
from trtship.runtime.cpu import describe_cpu
from trtship.runtime.cuda.driver import describe_gpu
from trtship.runtime.loading import open_model
from trtship.runtime.model import Model


@dataclass(frozen=True)
class CheckedModel:
    model: Model
    environment: str  # the library, its version and the hardware, for `AccuracyCheck.ran_on`
    simulated: bool  # whether the graph runs unfused on ONNX Runtime's CPU provider instead of its target backend


def load_graph_for_check(target: QuantizationTarget, onnx_bytes: bytes, spec: ModelSpec) -> CheckedModel:
    """Load a serialized graph on the CPU. A TensorRT graph is always simulated, since it has no engine yet."""
    if target == QuantizationTarget.ONNXRUNTIME:
        model = create_session_model(create_cpu_session(onnx_bytes), spec)
        return CheckedModel(model, _describe_cpu_environment(target), simulated=False)
    if target == QuantizationTarget.OPENVINO and find_spec(target):
        # OpenVINO raises RuntimeError for an unsupported operator. `backend="auto"` then skips it too.
        with suppress(RuntimeError):
            model = create_host_model(create_openvino_pipeline(onnx_bytes, spec, exact=True), spec)
            return CheckedModel(model, _describe_cpu_environment(target), simulated=False)
    model = create_simulated_model(onnx_bytes, spec)
    return CheckedModel(model, _describe_cpu_environment(QuantizationTarget.ONNXRUNTIME), simulated=True)


def load_bundle_for_check(bundle: Bundle, target: QuantizationTarget, precision: Precision) -> CheckedModel:
    """Load the bundle's graph for `target` and `precision`, or for TensorRT its engine if GPU 0 can run one."""
    if target == QuantizationTarget.TENSORRT:
        with suppress(UnavailableError):
            engine = find_compatible_engine(bundle, precision, 0)
            model = open_model(bundle, precision, Backend.TENSORRT, 0, exact=True)
            return CheckedModel(model, f"{engine.library} {engine.version} on {describe_gpu(0).name}", simulated=False)
    return load_graph_for_check(target, bundle.read(get_model_filename(precision, target)), bundle.manifest.description)


def _describe_cpu_environment(library: str) -> str:
    version = next((version for name, version in get_installed_versions().items() if name.startswith(library)), "")
    return f"{library} {version} on {describe_cpu()}"

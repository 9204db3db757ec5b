"""The backends. Each is one module with `open_pipeline`, and one entry here."""

from collections.abc import Callable

from trtship.bundle import Bundle
from trtship.runtime.backends import onnxruntime, openvino, tensorrt
from trtship.runtime.backends.execution_config import Backend, ExecutionConfig
from trtship.runtime.pipelines.interface import NetworkPipeline

# In order of preference, fastest first. Each key is (backend, runs on a GPU).
BACKENDS: dict[tuple[Backend, bool], Callable[[Bundle, ExecutionConfig], NetworkPipeline]] = {
    (Backend.TENSORRT, True): tensorrt.open_pipeline,
    (Backend.ONNXRUNTIME, True): onnxruntime.open_pipeline,
    (Backend.OPENVINO, False): openvino.open_pipeline,
    (Backend.ONNXRUNTIME, False): onnxruntime.open_pipeline,
}

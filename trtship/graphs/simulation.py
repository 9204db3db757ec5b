"""Simulating FP16 and INT8 graphs on the CPU, with rounding at exactly the nodes where the graph specifies it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trtship.bundle import EngineBindings, ModelSpec, Precision, TensorFormat
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.fp16 import emulate_fp16
from trtship.graphs.runner import GraphRunner
from trtship.runtime.backends.execution_config import Backend, ExecutionConfig
from trtship.runtime.backends.onnxruntime import OnnxRuntimeNetwork
from trtship.runtime.cuda.layouts import arrange_input, restore_outputs
from trtship.runtime.model import Model
from trtship.runtime.pipelines.host import HostPipeline
from trtship.runtime.pipelines.interface import Pipeline
from trtship.runtime.results import PredictOptions
from trtship.types import Float32Array


def create_simulated_model(content: bytes, spec: ModelSpec) -> Model:
    """Create a slow, simulated `Model`, to measure the accuracy of a graph whose backend is unavailable."""
    return create_session_model(create_simulation_runner(content).session, spec)


def create_simulation_runner(content: bytes) -> GraphRunner:
    """Create a runner that computes in FP32, and rounds at the outputs of FP16 nodes and at Q/DQ nodes."""
    return GraphRunner(serialize_model(emulate_fp16(parse_model(content))), simulate_int8=True)


def simulate_engine_graph(
    content: bytes, bindings: EngineBindings, spec: ModelSpec
) -> Callable[[Float32Array], list[Float32Array]]:
    """Return a function that simulates an engine graph with `bindings`, on the float32 input and outputs of `spec`."""
    session = create_simulation_runner(content).session

    def run_graph(batch: Float32Array) -> list[Float32Array]:
        # ONNX Runtime takes and returns NCHW arrays, whatever memory order an engine would use.
        arranged, output_bindings = arrange_input(batch, bindings), bindings.tensors[1:]
        feed = np.moveaxis(arranged, -1, 1).copy() if bindings.input.format == TensorFormat.HWC8 else arranged
        tensors = {
            binding.name: np.moveaxis(tensor, 1, -1) if binding.format == TensorFormat.HWC8 else tensor
            for binding, tensor in zip(output_bindings, session.run(None, {bindings.input.name: feed}), strict=True)
        }
        return restore_outputs(tensors, len(batch), bindings, spec)

    return run_graph


def create_session_model(session: Any, spec: ModelSpec) -> Model:
    """Wrap an ONNX Runtime `session` in a `Model`."""
    network = OnnxRuntimeNetwork(session, spec)
    return create_host_model(HostPipeline(lambda *_: [network], spec), spec)


def create_host_model(pipeline: Pipeline, spec: ModelSpec) -> Model:
    """Wrap `pipeline` in a `Model` that has no bundle. With `exact=True`, any accuracy drop is due to the graph."""
    return Model(pipeline, spec, ExecutionConfig(Backend.AUTO, Precision.INT8, None, exact=True), PredictOptions())

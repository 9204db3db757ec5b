"""`convert_engine_io` on single-channel and non-square inputs."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.networks import GraphBuilder
from trtship.bundle import InputSpec, ModelSpec, RawHead
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.engine_io import convert_engine_io
from trtship.graphs.fp16 import convert_to_fp16
from trtship.graphs.simulation import create_simulation_runner, simulate_engine_graph


@pytest.mark.parametrize(
    ("input_shape", "kernel", "stride", "expected_shape", "expected_block"),
    [
        ((1, 8, 12), 3, 1, (8, 8, 12), 1),
        ((1, 8, 12), 3, 2, (8, 4, 6), 2),
        ((1, 12, 8), 7, 4, (16, 3, 2), 4),
        ((3, 8, 12), 7, 2, (16, 4, 6), 2),
        ((3, 8, 11), 3, 2, (8, 8, 11), 1),  # the stride divides only the height
    ],
)
def test_space_to_depth_preserves_outputs(input_shape, kernel, stride, expected_shape, expected_block):
    graph, (channels, *size) = GraphBuilder(), input_shape
    weights = graph.rng.normal(size=(4, channels, kernel, kernel))
    stem = graph.add("Conv", "images", weights, strides=[stride] * 2, pads=[kernel // 2] * 4)
    model = parse_model(graph.serialize(stem))
    model.graph.inputs[0].shape = ir.Shape(["batch", *input_shape])
    fp16_graph, batch = serialize_model(convert_to_fp16(model, ())), graph.rng.random((2, *input_shape), np.float32)
    (expected,) = create_simulation_runner(fp16_graph)(batch)
    input_spec = InputSpec(
        "squash", tuple(size), tuple(size), mean=(0,) * channels, std=(1,) * channels, channels=channels
    )
    spec, model = ModelSpec((), input_spec, RawHead((expected.shape[1:],))), parse_model(fp16_graph)
    model.graph.outputs[0].name = next(iter(spec.outputs))
    bindings = convert_engine_io(model, spec)
    assert (bindings.input.shape, bindings.space_to_depth) == (expected_shape, expected_block)
    (actual,) = simulate_engine_graph(serialize_model(model), bindings, spec)(batch)
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-3)

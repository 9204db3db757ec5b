"""`convert_engine_io` changes a graph's bindings without changing its results."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.bundle import AnchorHead, AnchorLevel, DflHead, EngineBindings, InputSpec, ModelSpec, RawHead
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.engine_io import convert_engine_io
from trtship.graphs.fp16 import convert_to_fp16
from trtship.graphs.simulation import create_simulation_runner, simulate_engine_graph
from trtship.runtime.parity import compute_output_error

BATCH = np.concatenate(create_graph_inputs(2))


def run_and_verify_pass(graph, output, head, fp32_nodes=()):
    """Run `convert_engine_io`, assert that the outputs match, and return the bindings and the operator types."""
    fp16_graph = serialize_model(convert_to_fp16(parse_model(graph.serialize(output)), fp32_nodes))
    expected = create_simulation_runner(fp16_graph)(BATCH)
    spec = ModelSpec(("a", "b"), InputSpec.for_yolo(8), head or RawHead((expected[0].shape[1:],)))
    model = parse_model(fp16_graph)
    model.graph.outputs[0].name = next(iter(spec.outputs))
    bindings = convert_engine_io(model, spec)
    onnx.checker.check_model(content := serialize_model(model), full_check=True)
    assert compute_output_error(expected, simulate_engine_graph(content, bindings, spec)(BATCH), spec) < 2e-4
    return bindings, [node.op_type for node in model.graph]


@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    stride=st.integers(1, 4),
    pads=st.lists(st.integers(0, 3), min_size=4, max_size=4),
)
def test_input_conversion_preserves_outputs_for_any_stem_geometry(kernel, stride, pads):
    assume(all(pad < kernel_size for pad, kernel_size in zip(pads, kernel * 2, strict=True)))
    graph = GraphBuilder()
    stem = graph.add("Conv", "images", graph.rng.normal(size=(4, 3, *kernel)), strides=[stride] * 2, pads=pads)
    bindings, _ = run_and_verify_pass(graph, stem, None)
    assert (bindings.input.dtype, bindings.input.format) == ("float16", "hwc8")


@pytest.mark.parametrize(
    ("kernel", "stride", "pad", "shape"),
    [(6, 2, 2, (16, 4, 4)), (3, 2, 1, (16, 4, 4)), (7, 2, 3, (16, 4, 4)), (4, 4, 0, (48, 2, 2)), (3, 1, 1, (8, 8, 8))],
)
def test_strided_stem_gets_space_to_depth_input(kernel, stride, pad, shape):
    graph = GraphBuilder()
    weights = graph.rng.normal(size=(4, 3, kernel, kernel))
    bindings, _ = run_and_verify_pass(
        graph, graph.add("Conv", "images", weights, strides=[stride] * 2, pads=[pad] * 4), None
    )
    assert (bindings.input.shape, bindings.space_to_depth) == (shape, stride)


def test_input_without_conv_consumer_keeps_linear_format():
    graph = GraphBuilder()
    bindings, _ = run_and_verify_pass(graph, graph.add_conv(graph.add("Mul", "images", 2.0), 3, 4), None)
    assert (bindings.input.dtype, bindings.input.format) == ("float16", "linear")


def test_fp32_nodes_keep_float32_bindings():
    graph, head = GraphBuilder(), AnchorHead((AnchorLevel(1, ((1, 1),)),))
    output = graph.add("Transpose", graph.add_conv("images", 3, 7), perm=[0, 2, 3, 1])
    bindings, _ = run_and_verify_pass(graph, output, head, fp32_nodes={"n0", "n1"})
    assert bindings == EngineBindings.from_model_spec(ModelSpec(("a", "b"), InputSpec.for_yolo(8), head))


@pytest.mark.parametrize("fp32_nodes", [(), {"n1"}])
def test_anchor_head_output_is_padded_conv_output(fp32_nodes):
    graph = GraphBuilder()
    output = graph.add("Transpose", graph.add_conv("images", 3, 14), perm=[0, 2, 3, 1])
    bindings, operators = run_and_verify_pass(
        graph, output, AnchorHead((AnchorLevel(1, ((1, 1), (2, 2))),)), fp32_nodes
    )
    ((binding,),) = bindings.outputs.values()
    assert (operators, binding.shape, binding.padding_channels) == (["Conv"], (16, 8, 8), 2)


@pytest.mark.parametrize("fp32_nodes", [(), {"n3"}])
def test_dfl_head_output_is_split_into_box_and_class_bindings(fp32_nodes):
    graph = GraphBuilder()
    features = graph.add_conv("images", 3, 4)
    output = graph.add("Concat", graph.add_conv(features, 4, 12), graph.add_conv(features, 4, 2), axis=1)
    bindings, operators = run_and_verify_pass(graph, output, DflHead((1,), reg_max=3), fp32_nodes)
    assert operators == ["Conv"] * 3 and [binding.shape[0] for binding in bindings.outputs["level0"]] == [16, 8]

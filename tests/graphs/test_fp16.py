import numpy as np
import onnx
import pytest

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.graphs.editing import FLOAT16, FLOAT32, parse_model, serialize_model
from trtship.graphs.fp16 import convert_to_fp16, emulate_fp16
from trtship.graphs.overflow import find_fp32_nodes
from trtship.graphs.runner import GraphRunner
from trtship.runtime.parity import compute_relative_error


def measure_fp16_error(content, fp32_nodes):
    fp16_graph = serialize_model(convert_to_fp16(parse_model(content), fp32_nodes))
    onnx.checker.check_model(fp16_graph, full_check=True)
    batch = np.concatenate(create_graph_inputs(seed=1))
    (expected,) = GraphRunner(content)(batch)
    (actual,) = GraphRunner(serialize_model(emulate_fp16(parse_model(fp16_graph))))(batch)
    return compute_relative_error(expected, actual)


def add_decomposed_layer_norm(graph, x):
    centred = graph.add("Sub", x, graph.add("ReduceMean", x, [-1]))
    variance = graph.add("ReduceMean", graph.add("Pow", centred, 2.0), [-1])
    return graph.add("Div", centred, graph.add("Sqrt", graph.add("Add", variance, 1e-5)))


def add_large_constant(graph, x):
    return graph.add("Mul", graph.add("Mul", x, 1e5), 1e-7)


def add_large_activation(graph, x):
    return graph.add_conv(graph.add_conv(x, 4, 4, gain=500), 4, 4, gain=1e-3)


@pytest.mark.parametrize("add_subgraph", [add_decomposed_layer_norm, add_large_constant, add_large_activation])
@pytest.mark.filterwarnings("ignore:overflow|invalid value")
def test_find_fp32_nodes_prevents_overflow(add_subgraph):
    graph = GraphBuilder()
    content = graph.serialize(graph.add_conv(add_subgraph(graph, graph.add_conv("images", 3, 4, gain=400)), 4, 2))
    fp32_nodes = find_fp32_nodes(content, create_graph_inputs())
    assert measure_fp16_error(content, fp32_nodes) < 0.01
    assert measure_fp16_error(content, set()) >= 0.1
    assert "n0" not in fp32_nodes


def test_layer_norm_stays_in_fp32():
    graph = GraphBuilder()
    normalized = graph.add("LayerNormalization", graph.add_conv("images", 3, 4, gain=400), np.ones(8))
    content = graph.serialize(graph.add_conv(normalized, 4, 2))
    model = convert_to_fp16(parse_model(content), fp32_nodes := find_fp32_nodes(content, create_graph_inputs()))
    output_types = [(node.op_type, node.outputs[0].dtype) for node in model.graph if node.op_type != "Cast"]
    assert output_types == [("Conv", FLOAT16), ("LayerNormalization", FLOAT32), ("Conv", FLOAT16)]
    assert measure_fp16_error(content, fp32_nodes) < 0.01


def test_fp16_graph_has_fp16_convs_and_fp32_io(detector_bundle):
    model = parse_model((detector_bundle / "model.fp16.onnx").read_bytes())
    assert {value.dtype for node in model.graph if node.op_type == "Conv" for value in node.inputs} == {FLOAT16}
    assert {value.dtype for value in (*model.graph.inputs, *model.graph.outputs)} == {FLOAT32}
    batch = np.random.default_rng(0).random((1, 3, 96, 96), np.float32)
    output = GraphRunner((detector_bundle / "model.fp16.onnxruntime.onnx").read_bytes())(batch)[0]
    np.testing.assert_array_equal(output, output.astype(np.float16))

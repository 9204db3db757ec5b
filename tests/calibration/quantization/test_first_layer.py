"""The first layer of an OpenVINO graph has 7-bit weights, whatever unweighted nodes precede it."""

import pytest

from tests.networks import GraphBuilder
from trtship.bundle import QuantizationTarget
from trtship.calibration.quantization.qdq_insertion import compute_weight_scales
from trtship.graphs.editing import parse_model

INPUT_PREFIXES = {
    "none": lambda graph: "images",
    "normalization": lambda graph: graph.add("Div", graph.add("Sub", "images", 127.5), 127.5),
    "transpose": lambda graph: graph.add("Transpose", "images", perm=[0, 1, 3, 2]),
    "concatenation": lambda graph: graph.add("Concat", "images", graph.add("Neg", "images"), axis=2),
}


@pytest.mark.parametrize("prefix", INPUT_PREFIXES)
@pytest.mark.parametrize("target", QuantizationTarget)
def test_only_first_openvino_layer_has_7_bit_weights(prefix, target):
    graph = GraphBuilder()
    stem = graph.add_conv(INPUT_PREFIXES[prefix](graph), 3, 4)
    model = parse_model(graph.serialize(graph.add_conv(graph.add_silu(stem), 4, 4)))
    max_values = [compute_weight_scales(node, target, 1.0)[1] for node in model.graph if node.op_type == "Conv"]
    assert max_values == [63 if target == QuantizationTarget.OPENVINO else 127, 127]

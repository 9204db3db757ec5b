import numpy as np
import onnx
import pytest

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.graphs.concatenations import remove_concatenations
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.fp16 import convert_to_fp16
from trtship.graphs.simulation import create_simulation_runner
from trtship.runtime.parity import compute_relative_error

BATCH = np.concatenate(create_graph_inputs(2))


def add_pointwise_conv(graph, source, in_channels, out_channels, activation="silu"):
    weights = graph.rng.normal(size=(out_channels, in_channels, 1, 1)) / in_channels**0.5
    conv = graph.add("Conv", source, weights, np.ones(out_channels))
    return graph.add_silu(conv) if activation == "silu" else graph.add(activation, conv)


def run_and_verify_pass(graph, *outputs):
    """Run `remove_concatenations`, assert that the outputs match, and return the number of remaining Concat nodes."""
    original = serialize_model(convert_to_fp16(parse_model(graph.serialize(*outputs)), ()))
    changed = remove_concatenations(model := parse_model(original))
    onnx.checker.check_model(content := serialize_model(model), full_check=True)
    expected_outputs = create_simulation_runner(original)(BATCH)
    for expected, actual in zip(expected_outputs, create_simulation_runner(content)(BATCH), strict=True):
        assert compute_relative_error(expected, actual) < 1e-3
    concat_count = sum(node.op_type == "Concat" for node in model.graph)
    assert changed == (concat_count == 0)
    return concat_count


@pytest.mark.parametrize(
    ("depth", "activation", "shared_index", "expected_count"),
    [(1, "silu", None, 0), (1, "Relu", None, 0), (2, "silu", None, 1), (1, "Sigmoid", None, 1)]
    + [(1, "silu", shared_index, 1) for shared_index in range(4)],
)
def test_csp_concat_is_removed_only_for_one_unshared_bottleneck(depth, activation, shared_index, expected_count):
    graph = GraphBuilder()
    source = graph.add_conv("images", 3, 8)
    first = main = add_pointwise_conv(graph, source, 8, 4, activation)
    for _ in range(depth):
        residual = graph.add_silu(graph.add_conv(add_pointwise_conv(graph, main, 4, 4), 4, 4))
        main = graph.add("Add", main, residual)
    bypass = add_pointwise_conv(graph, source, 8, 4, activation)
    output = add_pointwise_conv(graph, graph.add("Concat", main, bypass, axis=1), 8, 8)
    # A second consumer of any tensor in the block prevents the rewrite.
    extra_outputs = [] if shared_index is None else [graph.add("Neg", (first, residual, main, bypass)[shared_index])]
    assert run_and_verify_pass(graph, output, *extra_outputs) == expected_count


@pytest.mark.parametrize("upsampled_first", [True, False])
def test_pointwise_conv_is_moved_before_upsampling(upsampled_first):
    graph = GraphBuilder()
    coarse, fine = graph.add_conv("images", 3, 12, strides=[2, 2]), graph.add_conv("images", 3, 8)
    parts = [graph.add("Resize", coarse, "", [1.0, 1, 2, 2], mode="nearest"), fine]
    concat = graph.add("Concat", *parts[:: 1 if upsampled_first else -1], axis=1)
    assert run_and_verify_pass(graph, *(add_pointwise_conv(graph, concat, 20, 4) for _ in range(2))) == 0


def test_c2f_concat_is_removed_by_reading_split_input():
    graph = GraphBuilder()
    split_input = graph.add_conv("images", 3, 8)
    first = graph.add("Split", split_input, axis=1, num_outputs=2)
    graph.nodes[-1].output.append("second")
    concat = graph.add("Concat", first, "second", graph.add_conv("second", 4, 4), axis=1)
    assert run_and_verify_pass(graph, add_pointwise_conv(graph, concat, 12, 8)) == 0


def test_concat_before_3x3_conv_is_not_removed():
    graph = GraphBuilder()
    concat = graph.add("Concat", graph.add_conv("images", 3, 8), graph.add_conv("images", 3, 8), axis=1)
    assert run_and_verify_pass(graph, graph.add_silu(graph.add_conv(concat, 16, 4))) == 1

import numpy as np

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.graphs.editing import parse_model
from trtship.graphs.runner import GraphRunner


def test_runner_copies_input_marked_as_output():
    graph, (batch,) = GraphBuilder(), create_graph_inputs(1)
    output = graph.add("Neg", "images")
    runner = GraphRunner.with_named_outputs(parse_model(graph.serialize(output)), ["images", output])
    marked_input, negated_input = runner(batch)
    batch.fill(np.nan)
    np.testing.assert_array_equal(marked_input, -negated_input)

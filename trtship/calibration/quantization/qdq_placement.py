"""Q/DQ placement: which activations are quantized, and which share a scale. It depends only on graph structure."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtship.calibration.quantization.ranges import SATURATING_ACTIVATIONS
from trtship.graphs.editing import WEIGHTED_OPS, get_constant, get_name, get_passthrough_inputs

ISOLATION_OP = "Identity"  # the operator that `isolate_head_inputs` inserts

ScaleGroup = tuple[str, ...]  # the names of tensors that share a scale and a zero point


@dataclass(frozen=True)
class QdqPlacement:
    layers: frozenset[str]  # the layers that run in INT8
    scale_groups: tuple[ScaleGroup, ...]
    activation_functions: dict[str, str]  # by tensor, for those consumed only by one of `SATURATING_ACTIVATIONS`
    sigmoid_outputs: frozenset[str]  # of quantized SiLUs; their range is [0, 1], so they need no histogram

    @property
    def tensors(self) -> list[str]:
        return [name for group in self.scale_groups for name in group]


def isolate_head_inputs(graph: ir.Graph, layers: Collection[str]) -> None:
    """Insert an Identity before each head layer whose input has other consumers.

    A head layer is one of `layers` with no weighted layer downstream. Its input error reaches the model's outputs
    directly, so it needs its own scale, or an unquantized input, where the other consumers do not.
    """
    nodes_before_layers: set[ir.Node] = set()
    for node in reversed(list(graph)):
        if any(consumer.op_type in WEIGHTED_OPS or consumer in nodes_before_layers for consumer in node.successors()):
            nodes_before_layers.add(node)
            continue
        head_input = node.inputs[0] if node.name in layers else None
        if head_input and len(head_input.consumers()) > 1 and (producer := head_input.producer()):
            copy = ir.val(f"{node.name}.tap", head_input.dtype, head_input.shape)
            producer.append(ir.node(ISOLATION_OP, [head_input], outputs=[copy], name=copy.name))
            node.replace_input_with(0, copy)


def place_qdq_at_inputs(graph: ir.Graph, layers: Collection[str]) -> QdqPlacement:
    """Quantize the inputs of `layers`.

    This suits TensorRT and OpenVINO, which fuse a layer with its activation and residual add, up to the next Q node.
    """
    return QdqPlacement(
        frozenset(layers), _create_scale_groups(list(_find_input_values(graph, layers))), {}, frozenset()
    )


def place_qdq_at_inputs_and_outputs(
    graph: ir.Graph, layers: Collection[str], fp32_nodes: Collection[str]
) -> QdqPlacement:
    """Quantize the inputs of `layers` and the outputs of their convolutions, as ONNX Runtime's QLinearConv requires.

    A convolution is left in floating point if its output must not be quantized: if it is a graph output, as in a
    detection head, or an input of one of `fp32_nodes`.
    """
    float_output_layers = {
        node.name
        for node in graph
        if node.op_type == "Conv"
        and any(
            value.is_graph_output() or any(consumer.name in fp32_nodes for consumer in value.consumers())
            for value in (*node.outputs, _get_fused_output(node))
        )
    }
    layers = set(layers) - float_output_layers
    outputs = [_get_fused_output(node) for node in graph if node.name in layers and node.op_type == "Conv"]
    activation_functions = {
        get_name(value): consumer_type
        for value in outputs
        if (consumer_type := get_consumer_type(value)) and consumer_type in SATURATING_ACTIVATIONS
    }
    # With Q/DQ pairs around both its Sigmoid and its Mul, a SiLU runs as a lookup table and an integer multiplication.
    silu_nodes = [node for value in outputs if get_consumer_type(value) == "SiLU" for node in value.consumers()]
    sigmoid_outputs = frozenset(get_name(node.outputs[0]) for node in silu_nodes if node.op_type == "Sigmoid")
    values = [*_find_input_values(graph, layers), *outputs, *(node.outputs[0] for node in silu_nodes)]
    return QdqPlacement(frozenset(layers), _create_scale_groups(values), activation_functions, sigmoid_outputs)


def get_consumer_type(value: ir.Value) -> str | None:
    """Return the operator type of `value`'s only consumer, "SiLU" for x * Sigmoid(x), and otherwise None."""
    consumers = {consumer.op_type: consumer for consumer in value.consumers()}
    if len(value.consumers()) == 1:
        return next(iter(consumers))
    if len(value.consumers()) == 2 and consumers.keys() == {"Sigmoid", "Mul"}:
        return "SiLU" if list(consumers["Sigmoid"].successors()) == [consumers["Mul"]] else None
    return None


def _find_input_values(graph: ir.Graph, layers: Collection[str]) -> Iterator[ir.Value]:
    """Yield the input of each of `layers`, and the shortcut of each residual add of two quantized convolutions."""
    node_indices = {node: index for index, node in enumerate(graph)}
    for node in graph:
        if node.name in layers:
            assert node.inputs[0] is not None
            yield node.inputs[0]
        elif node.op_type == "Add":
            # The add fuses with only one convolution. The other must output INT8, so it is the shortcut's: the one
            # whose input is produced earlier.
            convs = [conv for conv in node.predecessors() if conv.op_type == "Conv" and conv.name in layers]
            if len(convs) == 2:
                producer_indices = [
                    max((node_indices[producer] for producer in conv.predecessors()), default=-1) for conv in convs
                ]
                yield convs[producer_indices.index(min(producer_indices))].outputs[0]


def _create_scale_groups(values: list[ir.Value]) -> tuple[ScaleGroup, ...]:
    """Group each value with its sources through data-movement operators, and merge the groups that overlap."""
    groups: list[set[str]] = []
    for value in values:
        group = {get_name(member) for member in _trace_passthrough_sources(value)}
        overlapping = [other_group for other_group in groups if other_group & group]
        groups = [other_group for other_group in groups if other_group not in overlapping] + [group.union(*overlapping)]
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def _trace_passthrough_sources(value: ir.Value) -> Iterator[ir.Value]:
    yield value
    for source in get_passthrough_inputs(value):
        if get_constant(source) is None:
            yield from _trace_passthrough_sources(source)


def _get_fused_output(conv: ir.Node) -> ir.Value:
    """Return the output of `conv`, or of its ReLU if it has one: a Q node whose range starts at 0 subsumes the ReLU."""
    value = conv.outputs[0]
    return value.consumers()[0].outputs[0] if get_consumer_type(value) == "Relu" else value

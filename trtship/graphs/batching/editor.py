"""The tensor layout of a vectorized graph, and the edits that its batching rules are written with.

A *group* is one input of the original graph: as many images as its static batch size. A tensor is *batched* if it
depends on the images. If its original shape is (d0, d1, ...), it is stored *folded*, as (groups * d0, d1, ...), so
that convolutions and most other nodes need no change. A node that operates on axis 0 gets it *unfolded*, as
(groups, d0, d1, ...).
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from trtship.graphs.editing import add_constant, get_constant, get_name

TensorShape = tuple[int, ...]
Operand = ir.Value | int | Sequence[int]  # integers become an int64 constant


class BatchEditor:
    """Edits a graph for vectorization. Nodes are appended, so the graph must be sorted afterwards.

    Attributes:
        shapes: The shape of each tensor in the original graph.
        batched: The tensors that depend on the images.
    """

    def __init__(self, graph: ir.Graph, shapes: dict[ir.Value, TensorShape], batched: set[ir.Value], images: ir.Value):
        self.graph, self.shapes, self.batched = graph, shapes, batched
        self._images, self._indices = images, count()

    @cached_property
    def group_count(self) -> ir.Value:
        """The number of groups, as a tensor of shape (1,)."""
        return self.add_node("Div", self.add_node("Shape", self._images, end=1), self.shapes[self._images][:1])

    def create_name(self) -> str:
        return f"batching.{next(self._indices)}"

    def to_value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        return add_constant(self.graph, self.create_name(), np.array(operand, np.int64))

    def add_node(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        name, inputs = self.create_name(), list(map(self.to_value, operands))
        output = ir.val(name)
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=name))
        return output

    def get_input_shape(self, node: ir.Node, index: int = 0) -> TensorShape:
        return self.shapes[get_input(node, index)]

    def has_only_batched_data(self, node: ir.Node) -> bool:
        """Whether input 0 is the only batched input of `node`."""
        return self.batched.isdisjoint(node.inputs[1:])

    def set_input(self, node: ir.Node, index: int, operand: Operand) -> None:
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, self.to_value(operand))

    def fold(self, value: ir.Value, shape: TensorShape) -> ir.Value:
        """Return `value`, which holds the groups consecutively, in the folded layout of the original `shape`."""
        return self.add_node("Reshape", value, (-1, *shape[1:]))

    def unfold(self, value: ir.Value, shape: TensorShape | None = None) -> ir.Value:
        """Return `value` as (groups, *shape), repeated if it is not batched. `shape` defaults to its original shape."""
        shape = self.shapes[value] if shape is None else shape
        if value in self.batched:
            return self.add_node("Reshape", value, (-1, *shape))
        repeats = self.add_node("Concat", self.group_count, (1,) * len(shape), axis=0) if shape else self.group_count
        return self.add_node("Expand", self.add_node("Reshape", value, (1, *shape)), repeats)

    def unfold_node(self, node: ir.Node, input_indices: Sequence[int] = (0,)) -> None:
        """Unfold the inputs of `node` at `input_indices`, and fold its outputs."""
        for index in input_indices:
            node.replace_input_with(index, self.unfold(get_input(node, index)))
        self.fold_outputs(node)

    def fold_outputs(self, node: ir.Node) -> None:
        for output in node.outputs:
            if output in self.shapes:
                folded = self.fold(output, self.shapes[output])
                self.replace_value(output, folded)
                reshape = folded.producer()
                assert reshape is not None
                reshape.replace_input_with(0, output)

    def replace_value(self, original: ir.Value, replacement: ir.Value) -> None:
        """Make the consumers of the batched tensor `original` read the folded tensor `replacement`."""
        original.replace_all_uses_with(replacement, replace_graph_outputs=True)
        self.shapes[replacement] = self.shapes[original]
        self.batched.add(replacement)

    def move_into_loop(self, nodes: Sequence[ir.Node]) -> None:
        """Run `nodes`, which are in topological order, once for each group. This is valid for any operator."""
        members = {member for node in nodes for member in list_nested_nodes(node)}
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not members.issuperset(value.consumers())
        ]
        index, condition = (ir.val(self.create_name(), dtype, ()) for dtype in (ir.DataType.INT64, ir.DataType.BOOL))
        body_nodes = []
        for value in dict.fromkeys(value for node in nodes for value in list_operands(node)):
            if value in self.batched and value.producer() not in members:
                group = ir.val(self.create_name(), value.dtype, self.shapes[value])
                body_nodes.append(ir.node("Gather", [self.unfold(value), index], outputs=[group]))
                for use in value.uses():
                    if use.node in members:
                        use.node.replace_input_with(use.idx, group)
        results = [ir.val(self.create_name(), value.dtype) for value in outputs]
        for output, result in zip(outputs, results, strict=True):
            internal_uses = [use for use in output.uses() if use.node in members]
            self.replace_value(output, self.fold(result, self.shapes[output]))
            for use in internal_uses:
                use.node.replace_input_with(use.idx, output)
        next_condition = ir.val(self.create_name(), ir.DataType.BOOL, ())
        body_nodes.append(ir.node("Identity", [condition], outputs=[next_condition]))
        # An output whose size depends on the image then fails, instead of being assigned to the wrong images.
        reshapes = [
            ir.node(
                "Reshape", [value, self.to_value(self.shapes[value])], outputs=[ir.val(self.create_name(), value.dtype)]
            )
            for value in outputs
        ]
        self.graph.remove(nodes)
        body = ir.Graph(
            [index, condition],
            [next_condition, *(node.outputs[0] for node in reshapes)],
            nodes=[*body_nodes, *nodes, *reshapes],
            name=self.create_name(),
        )
        initial_condition = add_constant(self.graph, "batching.true", np.array(True))
        inputs = [self.add_node("Squeeze", self.group_count), initial_condition]
        self.graph.append(ir.node("Loop", inputs, {"body": body}, outputs=results, name=get_name(results[0])))


def get_input(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def get_integers(node: ir.Node, index: int) -> list[int]:
    """Return the constant input `index` of `node` as a flat list, which is empty if the input is absent."""
    array = get_constant(node.inputs[index]) if index < len(node.inputs) else None
    return [] if array is None else array.reshape(-1).tolist()


def list_nested_nodes(node: ir.Node) -> list[ir.Node]:
    """Return `node` and the nodes of its subgraphs."""
    subgraphs = (
        attribute.as_graph() for attribute in node.attributes.values() if attribute.type == ir.AttributeType.GRAPH
    )
    return [node, *(nested for subgraph in subgraphs for nested in subgraph.all_nodes())]


def list_operands(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` and of the nodes in its subgraphs."""
    return [value for nested in list_nested_nodes(node) for value in nested.inputs if value is not None]

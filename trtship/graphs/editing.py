"""Parsing, querying and editing ONNX IR graphs."""

import re
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import (
    ClearMetadataAndDocStringPass,
    LiftConstantsToInitializersPass,
    NameFixPass,
    RemoveUnusedNodesPass,
)

OPSET = 20  # Q/DQ nodes accept FP16 scales from opset 19, and Gelu is a single operator from opset 20
FLOAT32, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_DATA_MOVEMENT_OPS = ("Concat", "MaxPool", "Resize")


def parse_model(content: bytes) -> ir.Model:
    """Deserialize a model, infer its types and shapes, and give every node and value a unique name."""
    model = ir.from_proto(onnx.shape_inference.infer_shapes(content))
    NameFixPass()(model)
    return model


def serialize_model(model: ir.Model) -> bytes:
    """Remove the unused nodes of `model` and make its names unique, both in place, then serialize it."""
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


def strip_metadata(model: ir.Model) -> ir.Model:
    """Remove all metadata in place, and convert Constant nodes to initializers, which the graph passes require."""
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    # PyTorch's exporter records each node's Python stack trace, which contains the user's file paths.
    ClearMetadataAndDocStringPass()(model)
    outputs = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *outputs):
        value.metadata_props.clear()
    model.metadata_props.clear()
    return model


def cast_outputs_to_fp32(model: ir.Model) -> ir.Model:
    """Cast every output to float32 in place, the type that all backends return. Integers up to 2**24 stay exact."""
    for index, value in enumerate(model.graph.outputs):
        if value.dtype not in (FLOAT32, None):
            output, value.name = ir.val(get_name(value), FLOAT32, value.shape), f"{value.name}.own"
            model.graph.append(ir.node("Cast", [value], {"to": FLOAT32}, outputs=[output]))
            model.graph.outputs[index] = output
    return model


def get_name(item: ir.Node | ir.Value | None) -> str:
    assert item is not None and item.name
    return item.name


def get_layer_name(node: ir.Node) -> str:
    """Return the PyTorch module's name if the name of the node's weight or bias contains it, or else the node's."""
    bias_adds = [consumer for consumer in node.successors() if consumer.op_type == "Add" and node.op_type == "MatMul"]
    for value in (value for layer_node in (node, *bias_adds) for value in layer_node.inputs):
        if value and value.is_initializer() and (match := re.fullmatch(r"(.+)\.(weight|bias)", get_name(value))):
            return match[1]
    return get_name(node)


def get_constant(value: ir.Value | None) -> NDArray[Any] | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_producer(value: ir.Value | None, op_type: str) -> ir.Node | None:
    """Return the node that produces `value` if its type is `op_type`, or else None."""
    node = value.producer() if value else None
    return node if node and node.op_type == op_type else None


def get_sole_consumer(value: ir.Value, op_type: str) -> ir.Node | None:
    """Return the consumer of `value` if its type is `op_type` and `value` has no other use, or else None."""
    nodes = [use.node for use in value.uses()]
    return nodes[0] if [node.op_type for node in nodes] == [op_type] and not value.is_graph_output() else None


def is_dense_conv(node: ir.Node) -> bool:
    """Whether `node` is a 2-D Conv with constant parameters and explicit padding, and without groups or dilation."""
    arrays, attributes = list(map(get_constant, node.inputs[1:])), node.attributes
    if node.op_type != "Conv" or [array.ndim for array in arrays if array is not None] != [4, 1][: len(arrays)]:
        return False
    return (
        attributes.get_int("group", 1) == 1
        and set(attributes.get_ints("dilations", (1,))) == {1}
        and attributes.get_string("auto_pad", "NOTSET") == "NOTSET"
    )


def get_passthrough_inputs(value: ir.Value) -> list[ir.Value]:
    """Return the data inputs of the producer of `value` if that node only copies elements, or else [].

    Such a node (Concat, MaxPool or nearest-neighbour Resize) runs on INT8 tensors without requantization.
    """
    node = value.producer()
    if not node or node.op_type not in _DATA_MOVEMENT_OPS or node.attributes.get_string("mode", "nearest") != "nearest":
        return []
    return [source for source in (node.inputs if node.op_type == "Concat" else node.inputs[:1]) if source is not None]


def add_constant(graph: ir.Graph, name: str, array: NDArray[Any]) -> ir.Value:
    """Return the initializer called `name`, creating it from `array` if it does not exist."""
    if name not in graph.initializers:
        tensor = ir.tensor(array, name=name)
        graph.register_initializer(ir.val(name, tensor.dtype, array.shape, const_value=tensor))
    return graph.initializers[name]


def set_constant(node: ir.Node, index: int, array: NDArray[Any]) -> None:
    """Set input `index` of `node` to `array`, in a separate initializer because other nodes may share the old one."""
    assert node.graph is not None
    value = add_constant(node.graph, f"{node.name}.input{index}", array)
    value.const_value, value.shape = ir.tensor(array, name=value.name), ir.Shape(array.shape)
    value.dtype = value.const_value.dtype
    node.replace_input_with(index, value)


def insert_before(
    anchor: ir.Node, operator: str, inputs: list[ir.Value], name: str, dtype: ir.DataType | None, **attributes: Any
) -> ir.Value:
    """Insert an `operator` node before `anchor`. Return its output, which is given the shape of `inputs[0]`."""
    output = ir.val(name, dtype, inputs[0].shape)
    anchor.prepend(ir.node(operator, inputs, attributes, outputs=[output], name=name))
    return output


def rename_value(model: ir.Model, value: ir.Value, name: str) -> None:
    """Rename `value` to `name`. Another value that already has that name gets a suffix."""
    conflicting_value = ir.convenience.create_value_mapping(model.graph).get(name)
    if conflicting_value is not None and conflicting_value is not value:
        conflicting_value.name = f"{name}.inner"
    value.name = name

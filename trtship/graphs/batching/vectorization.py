"""Vectorizing a graph with a static batch size, so that it takes any number of images.

Changing the batch size in the constants is not sufficient: an exporter also removes operations that have no effect at
that size, such as adding each image's offset to an index. The graph is therefore treated as a function of one group of
images, and mapped over the groups, which gives the original results by construction.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from trtship.graphs.batching.editor import BatchEditor, TensorShape, list_nested_nodes, list_operands
from trtship.graphs.batching.rules import BATCHING_RULES
from trtship.graphs.editing import add_constant, get_name
from trtship.graphs.runner import GraphRunner
from trtship.types import Float32Array

_DATA_DEPENDENT_SHAPE_OPS = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}
# The inputs whose values determine the shape of the operator's output.
_SHAPE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Unsqueeze"), slice(1, None)),
    **dict.fromkeys(("OneHot", "Pad", "TopK"), slice(1, 2)),
}
_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


def vectorize_graph(model: ir.Model, group: Float32Array, batch_axes: Sequence[int], *, pad_batch: bool) -> ir.Model:
    """Vectorize `model` in place. The images will be consecutive in each output, which the caller must reshape.

    Args:
        model: A graph with inferred types.
        group: A valid input of `model`, on which the tensor shapes are measured.
        batch_axes: For each output, the axis that indexes the images of `group`.
        pad_batch: Repeat the last image to fill the last group, and remove its results. Without padding, a graph may
            fail unless the number of images is a multiple of `len(group)`.
    """
    graph, images = model.graph, model.graph.inputs[0]
    batched, dynamic_nodes = _trace_dependencies(graph)
    shapes = _measure_shapes_and_fold_indices(model, group, batched, dynamic_nodes)
    static_nodes = [node for node in graph if node not in dynamic_nodes and not batched.isdisjoint(node.outputs)]
    padded_images = ir.val("batching.images", images.dtype) if pad_batch else images
    editor = BatchEditor(graph, shapes, batched, padded_images)
    if pad_batch:
        editor.replace_value(images, padded_images)
        _pad_to_groups(editor, images, padded_images)
    for node in static_nodes:
        rule = None if node.domain else BATCHING_RULES.get(node.op_type)
        if not (rule and rule(editor, node)):
            editor.move_into_loop([node])
    if dynamic_nodes:
        editor.move_into_loop([node for node in graph if node in dynamic_nodes])
    for index, (output, batch_axis) in enumerate(zip(list(graph.outputs), batch_axes, strict=True)):
        result, rank = editor.unfold(output) if batch_axis or output not in batched else output, len(shapes[output])
        if batch_axis:
            axes = (axis + 1 for axis in range(rank) if axis != batch_axis)
            result = editor.add_node("Transpose", result, perm=[0, batch_axis + 1, *axes])
        if pad_batch:
            result = editor.add_node("Reshape", result, (-1, math.prod(shapes[output]) // len(group)))
            result = editor.add_node("Slice", result, [0], editor.add_node("Shape", images, end=1), [0])
        result.dtype = ir.DataType.FLOAT
        graph.outputs[index] = result
    graph.sort()
    return model


def _pad_to_groups(editor: BatchEditor, images: ir.Value, padded_images: ir.Value) -> None:
    group_size = editor.shapes[images][0]
    last_index = editor.add_node("Sub", editor.add_node("Gather", editor.add_node("Shape", images), 0), 1)
    group_count = editor.add_node("Add", editor.add_node("Div", last_index, group_size), 1)
    indices = editor.add_node("Range", 0, editor.add_node("Mul", group_count, group_size), 1)
    inputs = [images, editor.add_node("Min", indices, last_index)]
    editor.graph.append(ir.node("Gather", inputs, outputs=[padded_images], name=get_name(padded_images)))


def _trace_dependencies(graph: ir.Graph) -> tuple[set[ir.Value], set[ir.Node]]:
    """Return the tensors that depend on the pixel values, and the nodes at or after one whose shapes may do so."""
    batched, dynamic_nodes = {graph.inputs[0]}, set[ir.Node]()
    for node in graph:
        operands = list_operands(node)
        if batched.isdisjoint(operands):
            continue
        if (
            node.op_type in _DATA_DEPENDENT_SHAPE_OPS
            or len(list_nested_nodes(node)) > 1
            or not all(map(_is_tensor, node.outputs))
            or not batched.isdisjoint(node.inputs[_SHAPE_INPUTS.get(node.op_type, slice(0))])
            or any(value.producer() in dynamic_nodes for value in operands)
        ):
            dynamic_nodes.add(node)
        if node in dynamic_nodes or node.op_type not in ("Shape", "Size"):
            batched.update(node.outputs)
    return batched, dynamic_nodes


def _is_tensor(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.SequenceType | ir.OptionalType)


def _measure_shapes_and_fold_indices(
    model: ir.Model, group: Float32Array, batched: set[ir.Value], dynamic_nodes: set[ir.Node]
) -> dict[ir.Value, TensorShape]:
    """Return each tensor's shape on `group`, and replace the integer tensors that are not batched with constants."""
    graph, probe = model.graph, model.clone()
    values = [
        value
        for node in graph
        for value in node.outputs
        if value.is_graph_output() or (value.name and _is_tensor(value) and node not in dynamic_nodes)
    ]
    indices = [value for value in values if value not in batched and value.dtype in _INDEX_TYPES]
    probe_values = ir.convenience.create_value_mapping(probe.graph)
    shape_nodes = [ir.node("Shape", [probe_values[get_name(value)]]) for value in values]
    probe.graph.extend(shape_nodes)
    outputs = [*(node.outputs[0] for node in shape_nodes), *(probe_values[get_name(value)] for value in indices)]
    arrays = GraphRunner.with_marked_outputs(probe, outputs, simulate_int8=True)(group)
    shapes = {value: tuple(map(int, array)) for value, array in zip(values, arrays, strict=False)}
    for value, array in zip(indices, arrays[len(values) :], strict=True):
        value.replace_all_uses_with(add_constant(graph, f"{value.name}.folded", array))
    constant_shapes = {
        value: tuple(tensor.shape.numpy())
        for value in graph.initializers.values()
        if (tensor := value.const_value) is not None
    }
    return shapes | constant_shapes | {graph.inputs[0]: group.shape}

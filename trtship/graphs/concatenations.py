"""Removing channel concatenations from an FP16 graph, for a builder that implements each as a copy.

TensorRT-RTX copies on sm75, but it fuses Add into convolutions, so both rewrites replace a Concat with an Add.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtship.graphs.editing import (
    FLOAT16,
    add_constant,
    get_constant,
    get_name,
    get_producer,
    get_sole_consumer,
    is_dense_conv,
    set_constant,
)


def remove_concatenations(model: ir.Model) -> bool:
    """Rewrite `model` in place wherever that reduces memory traffic. Returns whether `model` changed."""
    changed = False
    for node in list(model.graph):
        if node.op_type == "Concat" and node.attributes.get_int("axis") == 1 and not node.outputs[0].is_graph_output():
            values = (*node.inputs, *node.outputs)
            if all(value and value.dtype == FLOAT16 and _count_elements(value) for value in values):
                changed |= _merge_csp_branches(node) or _split_pointwise_convs(node)
    return changed


@dataclass(frozen=True)
class _ConvBlock:
    """A convolution with constant weights, then SiLU or ReLU. Both map a zero filter's output to zero."""

    conv: ir.Node
    activation: str
    values: tuple[ir.Value, ...]  # the outputs of the block's nodes, in topological order


def _match_conv_block(output: ir.Value | None) -> _ConvBlock | None:
    activation = output.producer() if output else None
    if output is None or activation is None or activation.op_type not in ("Mul", "Relu"):
        return None
    conv = get_producer(activation.inputs[0], "Conv")
    if conv is None or not is_dense_conv(conv) or len(conv.outputs[0].uses()) != len(activation.inputs):
        return None
    if activation.op_type == "Relu":
        return _ConvBlock(conv, "Relu", (conv.outputs[0], output))
    sigmoid = get_producer(activation.inputs[1], "Sigmoid")
    if sigmoid is None or sigmoid.inputs[0] is not conv.outputs[0] or len(sigmoid.outputs[0].uses()) != 1:
        return None
    return _ConvBlock(conv, "SiLU", (conv.outputs[0], sigmoid.outputs[0], output))


def _merge_csp_branches(concat: ir.Node) -> bool:
    """Turn `concat(a + f(a), b)` into `t + pad(f(t))`, where one convolution computes `t = concat(a, b)`.

    This is a CSP block with one residual bottleneck `f`. Only zero weights are added, so no result changes. With more
    bottlenecks, reading all of `t` would cost as much as the copy.
    """
    add = get_producer(concat.inputs[0], "Add")
    if len(concat.inputs) != 2 or add is None or get_sole_consumer(add.outputs[0], "Concat") is None:
        return False
    first, last, bypass = map(_match_conv_block, (*add.inputs, concat.inputs[1]))
    if not (first and last and bypass) or any(len(block.values[-1].uses()) != 1 for block in (last, bypass)):
        return False
    consumers = [use.node for use in first.values[-1].uses() if use.node is not add]
    are_parallel = first.conv.inputs[0] is bypass.conv.inputs[0] and first.activation == bypass.activation
    if not (are_parallel and _is_pointwise(first.conv) and _is_pointwise(bypass.conv) and len(consumers) == 1):
        return False
    if not is_dense_conv(consumers[0]) or consumers[0] is last.conv:
        return False

    bypass_channels = len(_get_weights(bypass.conv))
    weights = np.concatenate([_get_weights(first.conv), _get_weights(bypass.conv)])
    _set_parameters(first.conv, weights, np.concatenate([_get_bias(first.conv), _get_bias(bypass.conv)]))
    set_constant(consumers[0], 1, np.pad(_get_weights(consumers[0]), [(0, 0), (0, bypass_channels), (0, 0), (0, 0)]))
    weights = np.pad(_get_weights(last.conv), [(0, bypass_channels), (0, 0), (0, 0), (0, 0)])
    _set_parameters(last.conv, weights, np.pad(_get_bias(last.conv), (0, bypass_channels)))
    for value in (*first.values, *last.values, add.outputs[0]):
        value.shape = concat.outputs[0].shape
    concat.outputs[0].replace_all_uses_with(add.outputs[0])
    return True


def _split_pointwise_convs(concat: ir.Node) -> bool:
    """Turn `conv(concat(a, b))` into `conv_a(a) + conv_b(b)`, and apply `conv_a` before any upsampling of `a`.

    Each partial sum is rounded to FP16 once more than in the original.
    """
    convs = [use.node for use in concat.outputs[0].uses()]
    if not all(_is_pointwise(conv) and _count_elements(conv.outputs[0]) for conv in convs):
        return False
    parts = _rejoin_splits([value for value in concat.inputs if value])
    upsamplings = [_find_upsampling(part) for part in parts]
    sources = [node.inputs[0] if node else part for node, part in zip(upsamplings, parts, strict=True)]
    if all(upsamplings) or not _is_split_cheaper(parts, sources, convs):
        return False

    # The last term has the bias, and fuses the addition and the activation, so it must be at full resolution.
    final_index = upsamplings.index(None)
    boundaries = np.cumsum([_get_shape(part)[0] for part in parts[:-1]])
    for conv in convs:
        weights, partial_sum = np.split(_get_weights(conv), boundaries, axis=1), None
        assert conv.graph is not None
        for index in sorted(set(range(len(parts))) - {final_index}, key=lambda index: upsamplings[index] is None):
            name = f"{conv.name}.part{index}"
            filters = add_constant(conv.graph, f"{name}.weight", np.ascontiguousarray(weights[index]))
            term = _insert_fp16_node(conv, "Conv", [sources[index], filters], name)
            if upsampling := upsamplings[index]:
                term = _insert_fp16_node(
                    conv, "Resize", [term, *upsampling.inputs[1:]], f"{name}.resize", upsampling.attributes
                )
            partial_sum = _insert_fp16_node(conv, "Add", [term, partial_sum], f"{name}.sum") if partial_sum else term
        conv.replace_input_with(0, parts[final_index])
        set_constant(conv, 1, np.ascontiguousarray(weights[final_index]))
        if partial_sum:
            result = ir.val(f"{conv.name}.sum", FLOAT16, conv.outputs[0].shape)
            conv.outputs[0].replace_all_uses_with(result)
            conv.append(ir.node("Add", [conv.outputs[0], partial_sum], outputs=[result], name=get_name(result)))
    return True


def _is_split_cheaper(parts: list[ir.Value], sources: list[ir.Value | None], convs: list[ir.Node]) -> bool:
    """Compare the elements read and written per image with and without the split. `sources` precede any upsampling."""
    part_sizes, source_sizes = ([_count_elements(value) for value in values] for values in (parts, sources))
    upsampled_fraction = sum(
        source / part for source, part in zip(source_sizes, part_sizes, strict=True) if source != part
    )
    output_size = sum(_count_elements(conv.outputs[0]) for conv in convs)
    concat_traffic = sum(source_sizes) + sum(part_sizes) * (1 + len(convs))
    split_traffic = sum(source_sizes) * len(convs) + 2 * output_size * (len(parts) - 1 + upsampled_fraction)
    return split_traffic < concat_traffic and not any(conv.outputs[0].is_graph_output() for conv in convs)


def _rejoin_splits(parts: list[ir.Value]) -> list[ir.Value]:
    """Replace the outputs of a channel Split at the start of `parts` with its input, as in YOLOv8's C2f."""
    split = get_producer(parts[0], "Split")
    if split and split.attributes.get_int("axis") == 1 and list(split.outputs) == parts[: len(split.outputs)]:
        assert split.inputs[0] is not None
        return [split.inputs[0], *parts[len(split.outputs) :]]
    return parts


def _find_upsampling(value: ir.Value) -> ir.Node | None:
    """Return the nearest-neighbour Resize that produces `value`, if it is valid for any channel count."""
    node = get_producer(value, "Resize")
    if node is None or len(node.inputs) != 3 or len(value.uses()) != 1 or not _count_elements(node.inputs[0]):
        return None
    scales, is_nearest = get_constant(node.inputs[2]), node.attributes.get_string("mode", "nearest") == "nearest"
    is_cropping = node.attributes.get_string("coordinate_transformation_mode") == "tf_crop_and_resize"
    return node if is_nearest and not is_cropping and scales is not None and scales.tolist()[:-2] == [1, 1] else None


def _is_pointwise(node: ir.Node) -> bool:
    if not is_dense_conv(node) or _get_weights(node).shape[2:] != (1, 1):
        return False
    return set(node.attributes.get_ints("strides", (1,))) == {1} and not any(node.attributes.get_ints("pads", ()))


def _get_shape(value: ir.Value | None) -> tuple[int, ...]:
    """Return the static (channels, height, width) of a feature map, or () if they are unknown."""
    dimensions = tuple(value.shape)[1:] if value and value.shape else ()
    static_shape = tuple(dimension for dimension in dimensions if isinstance(dimension, int))
    return static_shape if len(static_shape) == len(dimensions) == 3 else ()


def _count_elements(value: ir.Value | None) -> int:
    """Return the number of elements per image, or 0 if the shape is unknown."""
    return math.prod(_get_shape(value) or [0])


def _get_weights(conv: ir.Node) -> NDArray[Any]:
    weights = get_constant(conv.inputs[1])
    assert weights is not None
    return weights


def _get_bias(conv: ir.Node) -> NDArray[Any]:
    bias = get_constant(conv.inputs[2]) if len(conv.inputs) > 2 else None
    return np.zeros(len(_get_weights(conv)), np.float16) if bias is None else bias


def _set_parameters(conv: ir.Node, weights: NDArray[Any], bias: NDArray[Any]) -> None:
    conv.resize_inputs(3)
    set_constant(conv, 1, weights)
    set_constant(conv, 2, bias)


def _insert_fp16_node(
    anchor: ir.Node, operator: str, inputs: list[ir.Value | None], name: str, attributes: Any = None
) -> ir.Value:
    output = ir.val(name, FLOAT16)
    anchor.prepend(ir.node(operator, inputs, attributes, outputs=[output], name=name))
    return output

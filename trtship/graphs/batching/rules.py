"""Batching rules, as in `jax.vmap`: for each operator, how to compute it for several groups at once.

A rule edits its node to read and write folded tensors. It returns False, before any edit, for a case that it does not
support.
"""

import math
import string
from collections.abc import Callable
from functools import partial

import onnx_ir as ir

from trtship.graphs.batching.editor import BatchEditor, TensorShape, get_input, get_integers

BatchingRule = Callable[[BatchEditor, ir.Node], bool]

_ELEMENTWISE_OPS = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip
    Cos Cosh Div Dropout Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
""".split()  # noqa: SIM905
_PER_SAMPLE_OPS = """
    AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LRN LpPool MaxPool SpaceToDepth
""".split()  # noqa: SIM905
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")


def _pad_rank(shape: TensorShape, rank: int) -> TensorShape:
    return (1,) * (rank - len(shape)) + shape


def _is_broadcast_unaffected(editor: BatchEditor, node: ir.Node) -> bool:
    """Whether each batched input spans the output's axis 0, and each other input is broadcast along it."""
    output_shape = editor.shapes[node.outputs[0]]
    return all(
        len(shape) == len(output_shape) and shape[:1] == output_shape[:1]
        if value in editor.batched
        else _pad_rank(shape, len(output_shape))[:1] in ((), (1,))
        for value, shape in ((value, editor.shapes[value]) for value in node.inputs if value is not None)
    )


def _unfold_for_broadcast(editor: BatchEditor, node: ir.Node) -> None:
    rank = max(len(editor.shapes[value]) for value in node.inputs if value is not None)
    for index, value in enumerate(node.inputs):
        if value is not None and value in editor.batched:
            node.replace_input_with(index, editor.unfold(value, _pad_rank(editor.shapes[value], rank)))
    editor.fold_outputs(node)


def _batch_elementwise(editor: BatchEditor, node: ir.Node) -> bool:
    if not _is_broadcast_unaffected(editor, node):
        _unfold_for_broadcast(editor, node)
    return True


def _batch_per_sample(editor: BatchEditor, node: ir.Node) -> bool:
    """MaxPool's second output indexes the whole tensor, and BatchNormalization has more outputs only in training."""
    return editor.has_only_batched_data(node) and len(node.outputs) == 1


def _batch_quantization(editor: BatchEditor, node: ir.Node) -> bool:
    is_per_tensor = math.prod(editor.get_input_shape(node, 1)) == 1
    return editor.has_only_batched_data(node) and (is_per_tensor or _get_axis(editor, node, 1) != 0)


def _batch_grid_sample(editor: BatchEditor, node: ir.Node) -> bool:
    _repeat_unbatched_inputs(editor, node, range(2))
    return True


def _batch_gemm(editor: BatchEditor, node: ir.Node) -> bool:
    has_bias = len(node.inputs) > 2 and node.inputs[2] is not None
    has_row_bias = has_bias and _pad_rank(editor.get_input_shape(node, 2), 2)[0] > 1
    return editor.has_only_batched_data(node) and not (node.attributes.get_int("transA", 0) or has_row_bias)


def _batch_matmul(editor: BatchEditor, node: ir.Node) -> bool:
    left_rank, right_rank = (len(editor.get_input_shape(node, index)) for index in range(2))
    if right_rank == 1 and not editor.has_only_batched_data(node):
        return False
    is_linear_layer = editor.has_only_batched_data(node) and right_rank <= 2 <= left_rank
    is_stacked = min(left_rank, right_rank) > 2 and _is_broadcast_unaffected(editor, node)
    if not (is_linear_layer or is_stacked):
        _unfold_for_broadcast(editor, node)
    return True


def _batch_einsum(editor: BatchEditor, node: ir.Node) -> bool:
    equation = node.attributes.get_string("equation", "")
    operand_terms, arrow, output_term = equation.replace(" ", "").partition("->")
    if not arrow:
        return False
    label = next(letter for letter in string.ascii_lowercase if letter not in equation)
    indices = [index for index, value in enumerate(node.inputs) if value in editor.batched]
    terms = [label * (index in indices) + term for index, term in enumerate(operand_terms.split(","))]
    node.attributes["equation"] = ir.AttrString("equation", f"{','.join(terms)}->{label}{output_term}")
    editor.unfold_node(node, indices)
    return True


def _batch_reshape(editor: BatchEditor, node: ir.Node) -> bool:
    editor.replace_value(node.outputs[0], editor.fold(get_input(node, 0), editor.shapes[node.outputs[0]]))
    return True


def _batch_transpose(editor: BatchEditor, node: ir.Node) -> bool:
    permutation = node.attributes.get_ints("perm") or range(len(editor.get_input_shape(node)))[::-1]
    if permutation and permutation[0] != 0:
        node.attributes["perm"] = ir.AttrInt64s("perm", [0, *(axis + 1 for axis in permutation)])
        editor.unfold_node(node)
    return True


def _get_axis(editor: BatchEditor, node: ir.Node, default: int) -> int:
    return node.attributes.get_int("axis", default) % len(editor.get_input_shape(node))


def _repeat_unbatched_inputs(editor: BatchEditor, node: ir.Node, indices: range) -> None:
    for index in indices:
        if (value := get_input(node, index)) not in editor.batched:
            node.replace_input_with(index, editor.fold(editor.unfold(value), editor.shapes[value]))


def _batch_along_axis(editor: BatchEditor, node: ir.Node, *, default_axis: int, data_count: int | None = 1) -> bool:
    """Batch an operator with an `axis` attribute, whose first `data_count` inputs, or else all, have the same rank."""
    axis, indices = _get_axis(editor, node, default_axis), range(len(node.inputs))[:data_count]
    if not editor.batched.isdisjoint(node.inputs[len(indices) :]):
        return False
    if axis != 0 and len({editor.get_input_shape(node, index)[0] for index in indices}) == 1:
        _repeat_unbatched_inputs(editor, node, indices)
    else:
        node.attributes["axis"] = ir.AttrInt64("axis", axis + 1)
        editor.unfold_node(node, indices)
    return True


def _batch_gather(editor: BatchEditor, node: ir.Node) -> bool:
    if editor.has_only_batched_data(node):
        return _batch_along_axis(editor, node, default_axis=0)
    axis, shape, output = _get_axis(editor, node, 0), editor.get_input_shape(node), node.outputs[0]
    outer_size, inner_size = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    data = editor.unfold(get_input(node, 0), (outer_size, shape[axis], inner_size))
    indices = editor.unfold(get_input(node, 1), (1, math.prod(editor.get_input_shape(node, 1)), 1))
    indices = editor.add_node("Expand", indices, (1, outer_size, 1, inner_size))
    gathered = editor.add_node("GatherElements", data, indices, axis=2)
    editor.replace_value(output, editor.fold(gathered, editor.shapes[output]))
    return True


def _batch_coordinates(editor: BatchEditor, node: ir.Node) -> bool:
    """Batch GatherND or ScatterND by prepending the group's index to each coordinate."""
    if node.attributes.get_int("batch_dims", 0):
        return False
    shape = editor.get_input_shape(node, 1)
    editor.unfold_node(node, range(len(node.inputs)))
    group_indices = editor.add_node("Range", 0, editor.add_node("Squeeze", editor.group_count), 1)
    group_indices = editor.add_node("Reshape", group_indices, (-1, *(1,) * len(shape)))
    group_indices = editor.add_node("Expand", group_indices, (1, *shape[:-1], 1))
    node.replace_input_with(1, editor.add_node("Concat", group_indices, get_input(node, 1), axis=-1))
    return True


def _get_axes(editor: BatchEditor, node: ir.Node, index: int, default_count: int | None = None) -> list[int]:
    """Return input `index` as non-negative axes. If it is absent, return the first `default_count` axes, or all."""
    rank = len(editor.get_input_shape(node))
    return [axis % rank for axis in get_integers(node, index) or range(rank)[:default_count]]


def _shift_axes(editor: BatchEditor, node: ir.Node, index: int, axes: list[int]) -> None:
    editor.set_input(node, index, [axis + 1 for axis in axes])
    editor.unfold_node(node)


def _batch_reduction(editor: BatchEditor, node: ir.Node) -> bool:
    axes = _get_axes(editor, node, 1)
    keeps_input = node.attributes.get_int("noop_with_empty_axes") == 1 and not get_integers(node, 1)
    if keeps_input or not axes:
        return False
    if 0 in axes:
        _shift_axes(editor, node, 1, axes)
    return True


def _batch_cumulative_sum(editor: BatchEditor, node: ir.Node) -> bool:
    if _get_axes(editor, node, 1) == [0]:
        editor.set_input(node, 1, 1)
        editor.unfold_node(node)
    return True


def _batch_slice(editor: BatchEditor, node: ir.Node) -> bool:
    for index in (1, 2, 4):  # all index inputs must have one type, and the new axes are int64
        if integers := get_integers(node, index):
            editor.set_input(node, index, integers)
    if 0 in (axes := _get_axes(editor, node, 3, len(get_integers(node, 1)))):
        _shift_axes(editor, node, 3, axes)
    else:
        editor.set_input(node, 3, axes)
    return True


def _batch_pad(editor: BatchEditor, node: ir.Node) -> bool:
    if not editor.has_only_batched_data(node):
        return False
    axes = _get_axes(editor, node, 3)
    if 0 in axes and any(get_integers(node, 1)[axes.index(0) :: len(axes)]):
        _shift_axes(editor, node, 3, axes)
    return True


def _batch_expand(editor: BatchEditor, node: ir.Node) -> bool:
    shape, output = editor.shapes[node.outputs[0]], node.outputs[0]
    padded_shape = _pad_rank(editor.get_input_shape(node), len(shape))
    if padded_shape[:1] == shape[:1]:
        expanded = editor.add_node("Expand", editor.fold(get_input(node, 0), padded_shape), (1, *shape[1:]))
    else:
        unfolded = editor.unfold(get_input(node, 0), padded_shape)
        expanded = editor.fold(editor.add_node("Expand", unfolded, (1, *shape)), shape)
    editor.replace_value(output, expanded)
    return True


def _batch_tile(editor: BatchEditor, node: ir.Node) -> bool:
    if (repeats := get_integers(node, 1))[:1] != [1]:
        editor.set_input(node, 1, [1, *repeats])
        editor.unfold_node(node)
    return True


def _batch_resize(editor: BatchEditor, node: ir.Node) -> bool:
    shape, sizes = editor.get_input_shape(node), get_integers(node, 3)
    axes = [axis % len(shape) for axis in node.attributes.get_ints("axes") or range(len(shape))]
    if not editor.has_only_batched_data(node) or shape[0] != editor.shapes[node.outputs[0]][0] or 0 in axes[1:]:
        return False
    if sizes and axes[0] == 0:
        if node.attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
            return False
        leading_size = editor.add_node("Shape", get_input(node, 0), end=1)
        editor.set_input(node, 3, editor.add_node("Concat", leading_size, sizes[1:], axis=0))
    return True


BATCHING_RULES: dict[str, BatchingRule] = {
    **dict.fromkeys(_ELEMENTWISE_OPS, _batch_elementwise),
    **dict.fromkeys(_PER_SAMPLE_OPS, _batch_per_sample),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _batch_quantization),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _batch_reshape),
    **dict.fromkeys((f"Reduce{name}" for name in _REDUCTIONS), _batch_reduction),
    **dict.fromkeys(("GatherND", "ScatterND"), _batch_coordinates),
    **dict.fromkeys(
        ("Softmax", "LogSoftmax", "Hardmax", "LpNormalization", "LayerNormalization", "RMSNormalization", "TopK"),
        partial(_batch_along_axis, default_axis=-1),
    ),
    **dict.fromkeys(("ArgMax", "ArgMin", "Split"), partial(_batch_along_axis, default_axis=0)),
    **dict.fromkeys(
        ("Concat", "GatherElements", "ScatterElements"), partial(_batch_along_axis, default_axis=0, data_count=None)
    ),
    "CumSum": _batch_cumulative_sum,
    "Einsum": _batch_einsum,
    "Expand": _batch_expand,
    "Gather": _batch_gather,
    "Gemm": _batch_gemm,
    "GridSample": _batch_grid_sample,
    "MatMul": _batch_matmul,
    "Pad": _batch_pad,
    "Resize": _batch_resize,
    "Slice": _batch_slice,
    "Tile": _batch_tile,
    "Transpose": _batch_transpose,
}

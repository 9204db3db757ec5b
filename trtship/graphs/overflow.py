"""Selecting the nodes that stay in FP32 because they would overflow, underflow or lose precision in FP16."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from trtship.graphs.editing import FLOAT32, WEIGHTED_OPS, get_constant, get_name, parse_model
from trtship.graphs.runner import GraphRunner
from trtship.types import Float32Array

FP16_MAX = float(np.finfo(np.float16).max)
FP16_MIN_NORMAL = float(np.finfo(np.float16).smallest_normal)
# Safety factor on each measured amax, because other images produce larger activations than the few probe inputs.
_AMAX_HEADROOM = 8

_RANGE_EXPANDING_OPS = {"Pow", "Exp", "CumSum", "ReduceSum", "ReduceSumSquare", "ReduceL1", "ReduceL2", "ReduceProd"}
_RANGE_REDUCING_OPS = {"Sqrt", "Div", "Reciprocal", "Log", "Tanh", "Sigmoid", "Softmax", "Erf", *WEIGHTED_OPS}
# These square their input internally, so they can overflow even if their input and output are in range.
_NORMALIZATION_OPS = {"LayerNormalization", "GroupNormalization", "InstanceNormalization", "LpNormalization"}


def find_fp32_nodes(content: bytes, inputs: Iterable[Float32Array]) -> set[str]:
    """Return the names of the nodes to keep in FP32, from the graph's structure and its activations on `inputs`."""
    large_tensors = {name for name, amax in _measure_amax(content, inputs).items() if amax * _AMAX_HEADROOM > FP16_MAX}
    graph = parse_model(content).graph
    unbounded_values: set[ir.Value] = set()  # may exceed the FP16 range regardless of the measured amax
    fp32_nodes = set(_find_postprocessing_nodes(graph))
    for node in graph:
        operands = [value for value in node.inputs if value is not None]
        may_overflow = _is_range_expanding(node) or any(
            value in unbounded_values or _is_out_of_range_constant(value, node) for value in operands
        )
        if may_overflow and node.op_type not in _RANGE_REDUCING_OPS:
            unbounded_values.update(output for output in node.outputs if output.dtype == FLOAT32)
        has_large_tensor = any(value.name in large_tensors for value in (*operands, *node.outputs))
        if may_overflow or has_large_tensor or node.op_type in _NORMALIZATION_OPS:
            fp32_nodes.add(node)
    return {get_name(node) for node in fp32_nodes}


def _is_range_expanding(node: ir.Node) -> bool:
    return node.op_type in _RANGE_EXPANDING_OPS or (node.op_type == "Mul" and node.inputs[0] is node.inputs[1])


def _is_out_of_range_constant(value: ir.Value, consumer: ir.Node) -> bool:
    """Whether `value` is a constant that overflows in FP16, or underflows as an epsilon of 1e-8 does."""
    array = get_constant(value)
    if array is None or value.dtype != FLOAT32:
        return False
    amax = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
    # A batch norm's mean is almost zero after a bias-free layer on centred inputs, and is harmless if it underflows.
    is_mean = consumer.op_type == "BatchNormalization" and value is consumer.inputs[3]
    return amax > FP16_MAX or (0 < amax < FP16_MIN_NORMAL and not is_mean)


def _find_postprocessing_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes after the last weighted layers, such as box decoding. FP16 resolves only 0.5 px above 512."""
    backbone_nodes: set[ir.Node] = set()
    for node in reversed(graph):
        if node.op_type in WEIGHTED_OPS or any(successor in backbone_nodes for successor in node.successors()):
            backbone_nodes.add(node)
    return [node for node in graph if node not in backbone_nodes]


def _measure_amax(content: bytes, inputs: Iterable[Float32Array]) -> dict[str, float]:
    """Return each float32 tensor's amax over `inputs`. The reduction runs in the graph, so no tensor is retained."""
    model = parse_model(content)
    amax_values = {}
    for node in list(model.graph):
        for value in node.outputs:
            if value.dtype == FLOAT32:
                abs_node = ir.node("Abs", [value], outputs=[ir.val(f"{value.name}.abs")])
                amax = ir.val(f"{value.name}.amax", FLOAT32, ())
                node.append([abs_node, ir.node("ReduceMax", abs_node.outputs, {"keepdims": 0}, outputs=[amax])])
                amax_values[get_name(value)] = amax
    runner = GraphRunner.with_marked_outputs(model, amax_values.values())
    return dict(zip(amax_values, np.max([runner(batch) for batch in inputs], axis=0).tolist(), strict=True))

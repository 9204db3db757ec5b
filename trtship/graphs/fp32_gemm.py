"""Replacing FP32 matrix multiplications, for which TensorRT-RTX has no sm75 kernel, with FP32 operators that it has."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from trtship.graphs.cost import measure_layer_costs
from trtship.graphs.editing import FLOAT32, add_constant, get_constant, get_name

_MAX_EXPANDED_SIZE = 1 << 26  # elements per image: the multiplication's output has one for each MAC


def replace_fp32_gemms(model: ir.Model, input_shape: tuple[int, ...]) -> bool:
    """Replace the FP32 Gemm, MatMul and Einsum nodes of `model` in place. Return whether `model` was changed.

    A product with a constant matrix becomes a 1x1 convolution, and any other a multiplication followed by a sum.
    `input_shape` excludes the batch axis.
    """
    nodes = [node for node in model.graph if _is_fp32_product(node)]
    if activation_products := [get_name(node) for node in nodes if get_constant(node.inputs[1]) is None]:
        costs = measure_layer_costs(model, input_shape)
        if any(costs[name].mac_count > _MAX_EXPANDED_SIZE for name in activation_products if name in costs):
            return False
    for node in nodes:
        output, replacement = node.outputs[0], _ProductBuilder(node).build_product()
        replacement.dtype, replacement.shape = FLOAT32, output.shape
        output.replace_all_uses_with(replacement, replace_graph_outputs=True)
        model.graph.remove(node, safe=True)
        replacement.name = output.name
    return bool(nodes)


def _is_fp32_product(node: ir.Node) -> bool:
    equation = node.attributes.get_string("equation", "")
    is_explicit_einsum = node.op_type == "Einsum" and len(node.inputs) == 2 and "->" in equation and "." not in equation
    return (node.op_type in ("Gemm", "MatMul") or is_explicit_einsum) and node.outputs[0].dtype == FLOAT32


class _ProductBuilder:
    """Inserts the nodes that compute the output of one Gemm, MatMul or Einsum."""

    def __init__(self, node: ir.Node) -> None:
        self._node, self._indices = node, count()

    def build_product(self) -> ir.Value:
        attributes = self._node.attributes
        left, right, *biases = (value for value in self._node.inputs if value is not None)
        if self._node.op_type == "Einsum":
            return self._add_einsum(left, right, attributes.get_string("equation", ""))
        if attributes.get_int("transA", 0):
            left = self._add_node("Transpose", left, perm=[1, 0])
        is_transposed = attributes.get_int("transB", 0)
        if (weights := get_constant(right)) is not None and weights.ndim == 2:
            product = self._add_convolution(left, weights if is_transposed else weights.T)
        else:
            product = self._add_product(
                left, self._add_node("Transpose", right, perm=[1, 0]) if is_transposed else right
            )
        product = self._add_scaling(product, attributes.get_float("alpha", 1.0))
        for bias in biases:
            product = self._add_node("Add", product, self._add_scaling(bias, attributes.get_float("beta", 1.0)))
        return product

    def _add_convolution(self, value: ir.Value, weights: np.ndarray[Any, Any]) -> ir.Value:
        """Return `value @ weights.T`, for a `value` of any rank."""
        output_count, input_count = weights.shape
        pixels = self._add_node("Reshape", value, [-1, input_count, 1, 1])
        product = self._add_node("Conv", pixels, np.ascontiguousarray(weights[..., None, None]))
        shape = self._add_node("Concat", self._add_node("Shape", value, end=-1), [output_count], axis=0)
        return self._add_node("Reshape", product, shape)

    def _add_product(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Return `left @ right`. An operand of unknown rank is taken to be a stack of matrices."""
        if right.shape is not None and len(right.shape) == 1:
            return self._add_node("ReduceSum", self._add_node("Mul", left, right), [-1], keepdims=0)
        if left.shape is None or len(left.shape) > 1:
            right = self._add_node("Unsqueeze", right, [-3])
        products = self._add_node("Mul", self._add_node("Unsqueeze", left, [-1]), right)
        return self._add_node("ReduceSum", products, [-2], keepdims=0)

    def _add_einsum(self, left: ir.Value, right: ir.Value, equation: str) -> ir.Value:
        operand_terms, output_term = equation.replace(" ", "").split("->")
        labels = list(dict.fromkeys(output_term + operand_terms.replace(",", "")))
        operands = []
        for value, term in zip((left, right), operand_terms.split(","), strict=True):
            operand = self._add_node("Transpose", value, perm=[term.index(label) for label in labels if label in term])
            missing_axes = [axis for axis, label in enumerate(labels) if label not in term]
            operands.append(self._add_node("Unsqueeze", operand, missing_axes) if missing_axes else operand)
        products, summed_axes = self._add_node("Mul", *operands), list(range(len(output_term), len(labels)))
        return self._add_node("ReduceSum", products, summed_axes, keepdims=0) if summed_axes else products

    def _add_scaling(self, value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else self._add_node("Mul", value, np.array(factor, np.float32))

    def _add_node(
        self, op_type: str, *operands: ir.Value | Sequence[int] | np.ndarray[Any, Any], **attributes: Any
    ) -> ir.Value:
        graph = self._node.graph
        assert graph is not None
        inputs = [
            operand if isinstance(operand, ir.Value) else add_constant(graph, self._create_name(), np.asarray(operand))
            for operand in operands
        ]
        output = ir.val(self._create_name())
        self._node.prepend(ir.node(op_type, inputs, attributes, outputs=[output], name=output.name))
        return output

    def _create_name(self) -> str:
        return f"{get_name(self._node)}.expanded.{next(self._indices)}"

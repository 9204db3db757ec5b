"""FP16 conversion as a graph pass, because a strongly typed TensorRT network takes its precisions from the graph."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from trtship.graphs.editing import FLOAT16, FLOAT32, add_constant, get_constant, get_name, insert_before
from trtship.graphs.overflow import FP16_MIN_NORMAL


def convert_to_fp16(model: ir.Model, fp32_nodes: Collection[str]) -> ir.Model:
    """Convert `model` to FP16 in place, except for `fp32_nodes` and the graph's input and outputs."""
    opset = model.opset_imports[""]
    inserter = _CastInserter(model.graph, FLOAT16, fold_constants=True)
    for node in list(model.graph):
        if node.name not in fp32_nodes:
            inserter.convert_node(node, *_find_convertible_indices(node, opset, FLOAT32))
    return model


def convert_to_fp32(model: ir.Model) -> ir.Model:
    """Convert an FP16 `model` to FP32 in place. Weights and INT8 scales keep their exact values."""
    for node in model.graph:
        if node.op_type == "Cast" and node.attributes.get_int("to") == FLOAT16:
            node.attributes["to"] = ir.AttrInt64("to", FLOAT32)
    for value in (*model.graph.initializers.values(), *(value for node in model.graph for value in node.outputs)):
        if value.dtype == FLOAT16:
            value.dtype = FLOAT32
            if (array := get_constant(value)) is not None:
                value.const_value = ir.tensor(array.astype(np.float32), name=value.name)
    return model


def round_scales_to_fp16(scales: NDArray[Any]) -> NDArray[np.float32]:
    """Round INT8 `scales` to FP16 values, with a minimum of `FP16_MIN_NORMAL` to prevent underflow."""
    return np.asarray(np.maximum(scales, FP16_MIN_NORMAL).astype(np.float16), np.float32)


def emulate_fp16(model: ir.Model) -> ir.Model:
    """Rewrite `model` in place so that each FP16 node computes in FP32 and rounds its output, as tensor cores do.

    ONNX Runtime's CPU provider does not round between the nodes of an unmodified FP16 graph, so it would report FP32
    accuracy and no overflows.
    """
    opset = model.opset_imports[""]
    inserter = _CastInserter(model.graph, FLOAT32, fold_constants=False)
    for node in list(model.graph):
        inserter.convert_node(node, *_find_convertible_indices(node, opset, FLOAT16), round_outputs=True)
    return model


def _find_convertible_indices(node: ir.Node, opset: int, dtype: ir.DataType) -> tuple[list[int], list[int]]:
    """Return the indices of the inputs and outputs of type `dtype` for which the schema allows both FP32 and FP16."""
    has_subgraphs = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
    if node.domain or has_subgraphs or node.op_type in ("Cast", "CastLike"):
        return [], []
    schema = onnx.defs.get_schema(node.op_type, opset)
    float_type_variables = {
        constraint.type_param_str
        for constraint in schema.type_constraints
        if {"tensor(float)", "tensor(float16)"} <= set(constraint.allowed_type_strs)
    }

    def get_type_variables(
        values: Collection[ir.Value | None], parameters: Sequence[onnx.defs.OpSchema.FormalParameter]
    ) -> dict[int, str]:
        variables = {
            index: parameters[min(index, len(parameters) - 1)].type_str  # the last parameter may be variadic
            for index, value in enumerate(values)
            if value is not None and value.dtype == dtype
        }
        return {index: variable for index, variable in variables.items() if variable in float_type_variables}

    inputs, outputs = get_type_variables(node.inputs, schema.inputs), get_type_variables(node.outputs, schema.outputs)
    return list(inputs), [index for index, variable in outputs.items() if variable in inputs.values()]


class _CastInserter:
    """Converts nodes to `dtype`, casting each input value once.

    Each converted output is also cast back to its original type, for consumers that are not converted.
    """

    def __init__(self, graph: ir.Graph, dtype: ir.DataType, *, fold_constants: bool) -> None:
        self._graph, self._dtype, self._fold_constants = graph, dtype, fold_constants
        self._converted_values: dict[ir.Value, ir.Value] = {}

    def convert_node(
        self, node: ir.Node, input_indices: list[int], output_indices: list[int], *, round_outputs: bool = False
    ) -> None:
        """With `round_outputs`, converted consumers also read an output through the cast to its original type."""
        for index in input_indices:
            node.replace_input_with(index, self._convert_value(node.inputs[index], node))
        for index in output_indices:
            output = node.outputs[index]
            original = ir.val(get_name(output), output.dtype, output.shape)
            output.replace_all_uses_with(original, replace_graph_outputs=True)
            output.name, output.type = self._format_converted_name(original), ir.TensorType(self._dtype)
            cast = ir.node("Cast", [output], {"to": original.dtype}, outputs=[original], name=f"{output.name}.back")
            node.append(cast)
            if not round_outputs:
                self._converted_values[original] = output

    def _convert_value(self, value: ir.Value | None, consumer: ir.Node) -> ir.Value:
        assert value is not None
        if value not in self._converted_values:
            name, array = f"{self._format_converted_name(value)}.in", get_constant(value)
            if array is not None and self._fold_constants:
                converted = add_constant(self._graph, name, np.asarray(array, self._dtype.numpy()))
            else:
                converted = insert_before(consumer, "Cast", [value], name, self._dtype, to=self._dtype)
            self._converted_values[value] = converted
        return self._converted_values[value]

    def _format_converted_name(self, value: ir.Value) -> str:
        return f"{value.name}.{self._dtype.short_name()}"

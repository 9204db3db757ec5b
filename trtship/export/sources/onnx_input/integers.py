"""Converting the integer input of an ONNX graph to float32."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtship.errors import ExportError
from trtship.graphs.editing import (
    FLOAT32,
    add_constant,
    get_constant,
    get_name,
    insert_before,
)

# Operators whose output has the type of their first input, and which give the same pixels in floating point.
_DATA_MOVEMENT_OPS = frozenset(
    ("Expand", "Gather", "Identity", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze")
)


def convert_integer_uses(value: ir.Value, dtype: ir.DataType, path: Path) -> None:
    """Make `value` float32 up to the nodes that convert it, because TensorRT has no uint8 intermediate tensors."""
    value.type = ir.TensorType(FLOAT32)  # setting `dtype` would also change the graph's clones
    for node, index in list(value.uses()):
        assert node.graph is not None
        name = f"{node.name}.input{index}"
        if node.op_type in ("Shape", "Size"):
            continue
        if node.op_type in _DATA_MOVEMENT_OPS and index == 0:
            for output in node.outputs:
                convert_integer_uses(output, dtype, path)
        elif node.op_type == "Cast" and node.attributes.get_int("to") == FLOAT32:
            node.op_type = "Identity"
            node.attributes.clear()
        elif node.op_type == "DequantizeLinear" and (quantized := _insert_quantize_node(node, value, dtype)):
            node.replace_input_with(index, quantized)
        elif node.op_type == "Cast" or dtype in (ir.DataType.INT32, ir.DataType.INT64):
            # Normalization can give 2.9999998 for 3, which Cast would truncate.
            rounded = insert_before(node, "Round", [value], f"{name}.rounded", FLOAT32)
            if node.op_type != "Cast":
                rounded = insert_before(node, "Cast", [rounded], f"{name}.integer", dtype, to=dtype)
            node.replace_input_with(index, rounded)
        else:
            raise ExportError(
                f"{path} applies {node.op_type} to its {dtype.name.lower()} input, which TensorRT does not support; "
                "expected a Cast to floating point first.",
                remedy="Export the model again with a float32 input.",
            )


def _insert_quantize_node(dq_node: ir.Node, value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """Complete `dq_node` to a Q/DQ pair that reads integers from the float32 `value`. None unless it is per-tensor."""
    assert dq_node.graph is not None
    parameters = [parameter for parameter in dq_node.inputs[1:] if parameter]
    constants = [get_constant(parameter) for parameter in parameters]
    scalars = [float(constant.item()) for constant in constants if constant is not None and constant.size == 1]
    if len(scalars) != len(parameters):
        return None
    name, (scale, zero_point, *_) = get_name(dq_node), (*scalars, 0.0)
    for operator, operand in (("Sub", zero_point), ("Mul", scale)):
        constant = add_constant(dq_node.graph, f"{name}.{operator}.operand", np.array(operand, np.float32))
        value = insert_before(dq_node, operator, [value, constant], f"{name}.{operator}", FLOAT32)
    return insert_before(dq_node, "QuantizeLinear", [value, *parameters], f"{name}.quantized", dtype)

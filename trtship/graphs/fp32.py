"""Converting a graph that computes in float16, bfloat16 or float64 to float32."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from trtship.graphs.editing import FLOAT16, FLOAT32, WEIGHTED_OPS

_OTHER_FLOAT_DTYPES = (FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
_DTYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def find_other_float_dtypes(model: ir.Model) -> set[ir.DataType]:
    """Return the floating-point types other than float32 among the graph's inputs and its weighted layers' inputs."""
    layers = (node for node in model.graph.all_nodes() if node.op_type in WEIGHTED_OPS)
    values = (*model.graph.inputs, *(value for node in layers for value in node.inputs if value))
    return {value.dtype for value in values if value.dtype and value.dtype in _OTHER_FLOAT_DTYPES}


def convert_to_fp32(model: ir.Model, dtypes: Collection[ir.DataType]) -> ir.Model:
    """Change every tensor of one of `dtypes` to float32, in place. A Cast that then has no effect becomes Identity."""
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *(item for node in graph for item in node.outputs)):
            if value.const_value is not None and value.const_value.dtype in dtypes:
                value.const_value = _convert_tensor(value.const_value)
            if value.dtype in dtypes:
                value.type = ir.TensorType(FLOAT32)  # setting `dtype` would also change the graph's clones
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in _DTYPE_ATTRIBUTES and attribute.value in dtypes:
                node.attributes[name] = ir.AttrInt64(name, FLOAT32)
            elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in dtypes:
                node.attributes[name] = ir.AttrTensor(name, _convert_tensor(attribute.value))
        source = node.inputs[0] if node.op_type == "Cast" else None
        if source and source.dtype == node.attributes.get_int("to") == FLOAT32:
            node.op_type = "Identity"
            node.attributes.clear()
    return model


def _convert_tensor(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)

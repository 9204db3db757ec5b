"""Emitting Q/DQ (QuantizeLinear and DequantizeLinear) nodes in the format that each target runs as INT8.

TensorRT takes symmetric int8 activations, with FP16 scales in an FP16 graph. ONNX Runtime and OpenVINO take asymmetric
uint8 activations, with FP32 scales in an FP32 graph.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from trtship.bundle import QuantizationTarget
from trtship.graphs.editing import FLOAT32, add_constant, insert_before
from trtship.graphs.fp16 import convert_to_fp16, round_scales_to_fp16
from trtship.types import Float32Array


def is_symmetric(target: QuantizationTarget) -> bool:
    """Whether `target` requires every zero point to be 0."""
    return target == QuantizationTarget.TENSORRT


def get_activation_dtype(target: QuantizationTarget) -> ir.DataType:
    # ONNX Runtime fuses few operators with int8 activations, and OpenVINO miscomputes SiLU networks with them.
    return ir.DataType.INT8 if is_symmetric(target) else ir.DataType.UINT8


def round_scales(scales: ArrayLike, target: QuantizationTarget) -> Float32Array:
    """Round `scales` to the precision that `target`'s graph stores them in.

    Quantize constants with the result, so that quantization and dequantization use the same scale.
    """
    if target == QuantizationTarget.TENSORRT:
        return round_scales_to_fp16(np.asarray(scales))
    return np.asarray(scales, np.float32)


def insert_qdq_pair(
    anchor: ir.Node,
    activation: ir.Value,
    target: QuantizationTarget,
    scale: ArrayLike,
    zero_point: ArrayLike,
    *,
    name: str,
    axis: int | None = None,
) -> ir.Value:
    """Insert a per-tensor Q/DQ pair on `activation` before the node `anchor`, and return the dequantized value.

    `zero_point` must be in the range of `get_activation_dtype(target)`. `name` is the prefix of the new nodes and
    initializers, and `axis` an optional attribute of the DequantizeLinear. The caller reconnects the consumers.
    """
    dtype = get_activation_dtype(target)
    parameters = _add_initializers(
        anchor, name, scale=round_scales(scale, target), zero_point=np.asarray(zero_point, dtype.numpy())
    )
    quantized = insert_before(anchor, "QuantizeLinear", [activation, *parameters], f"{name}.q", dtype)
    attributes = {} if axis is None else {"axis": axis}
    return insert_before(anchor, "DequantizeLinear", [quantized, *parameters], f"{name}.dq", FLOAT32, **attributes)


def insert_dequantized_constant(
    anchor: ir.Node,
    quantized_values: NDArray[Any],
    scales: Float32Array,
    zero_points: ArrayLike = 0,
    *,
    name: str,
    axis: int,
) -> ir.Value:
    """Insert a DequantizeLinear of the constant `quantized_values` before the node `anchor`, and return its output.

    `scales` is a scalar, or has one entry per index of `axis`. It is stored unchanged. `zero_points` is broadcast to
    its shape. `name` is the prefix of the new node and initializers.
    """
    inputs = _add_initializers(
        anchor,
        name,
        levels=np.asarray(quantized_values, order="C"),
        scale=np.asarray(scales),
        zero_point=np.full(np.shape(scales), zero_points, quantized_values.dtype),
    )
    return insert_before(anchor, "DequantizeLinear", inputs, f"{name}.dq", FLOAT32, axis=axis)


def convert_float_precision(model: ir.Model, target: QuantizationTarget, fp32_nodes: Collection[str]) -> ir.Model:
    """Convert a finished Q/DQ graph to `target`'s float type: FP16 except `fp32_nodes` for TensorRT, otherwise FP32."""
    return convert_to_fp16(model, fp32_nodes) if target == QuantizationTarget.TENSORRT else model


def _add_initializers(node: ir.Node, prefix: str, **arrays: NDArray[Any]) -> list[ir.Value]:
    assert node.graph is not None
    return [add_constant(node.graph, f"{prefix}.{suffix}", array) for suffix, array in arrays.items()]

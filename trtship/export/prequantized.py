"""Importing a graph that already has Q/DQ nodes, such as one from quantization-aware training, with its scales."""

import copy
import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtship.bundle import BundleWriter, Precision, QuantizationTarget, get_model_filename
from trtship.bundle.calibration_record import METHOD_PREQUANTIZED, CalibrationRecord, QuantizedGraphRecord
from trtship.errors import ExportError
from trtship.graphs.cost import compute_mac_fraction, measure_layer_costs
from trtship.graphs.editing import (
    FLOAT16,
    FLOAT32,
    add_constant,
    get_constant,
    get_name,
    get_passthrough_inputs,
    insert_before,
    parse_model,
    serialize_model,
)
from trtship.graphs.fp16 import convert_to_fp32
from trtship.graphs.qdq import (
    convert_float_precision,
    get_activation_dtype,
    insert_dequantized_constant,
    insert_qdq_pair,
    is_symmetric,
    round_scales,
)
from trtship.types import Float32Array

log = logging.getLogger(__name__)

# For each supported dtype, the offset to subtract from quantized values and zero points to make them signed.
_UNSIGNED_OFFSETS = {ir.DataType.INT8: 0, ir.DataType.UINT8: 128, ir.DataType.INT32: 0}
_REMEDY = "Export the model with 8-bit QuantizeLinear and DequantizeLinear pairs, or in floating point."


@dataclass(frozen=True, eq=False)
class _QuantizedTensor:
    """A tensor that the source graph quantizes. Exactly one of `activation` and `constant` is set."""

    dq_node: ir.Node
    scale: Float32Array
    zero_point: NDArray[np.int64]  # for signed quantized values, whatever dtype the graph uses
    activation: ir.Value | None = None  # the input of the QuantizeLinear
    constant: Float32Array | None = None  # the dequantized weights or bias
    is_bias: bool = False

    def insert_float_equivalent(self) -> ir.Value:
        """Insert the tensor without Q/DQ nodes, and return it.

        An activation is still clipped to its quantization range: the model was trained with that clipping, and
        a ReLU may have been folded into it.
        """
        if self.constant is not None:
            return self._add_initializer("weight", self.constant)
        assert self.activation is not None
        bounds = [
            self._add_initializer(suffix, ((quantized_value - self.zero_point) * self.scale).astype(np.float32))
            for suffix, quantized_value in (("low", -128), ("high", 127))
        ]
        return insert_before(self.dq_node, "Clip", [self.activation, *bounds], f"{self.dq_node.name}.Clip", FLOAT32)

    def insert_quantized_equivalent(self, target: QuantizationTarget) -> ir.Value:
        """Insert the tensor with Q/DQ nodes in `target`'s format, and return the dequantized value."""
        scale, zero_point, activation = self.scale, self.zero_point, self.activation
        name, axis = get_name(self.dq_node), _get_axis(self.dq_node)
        if is_symmetric(target) and zero_point.any():
            # Use the smallest symmetric range that contains the asymmetric one, and clip activations to the latter.
            scale = (scale * (128 + np.abs(zero_point + 0.5) - 0.5) / 127).astype(np.float32)
            zero_point = np.zeros_like(zero_point)
            if activation is not None:
                activation = self.insert_float_equivalent()
        if activation is not None:
            zero_point = zero_point + _UNSIGNED_OFFSETS[get_activation_dtype(target)]
            return insert_qdq_pair(self.dq_node, activation, target, scale, zero_point, name=name, axis=axis)
        assert self.constant is not None
        scale = round_scales(scale, target)
        quantized_values = _quantize_constant(self.constant, scale, zero_point, axis).astype(np.int8)
        return insert_dequantized_constant(self.dq_node, quantized_values, scale, zero_point, name=name, axis=axis)

    def replace_uses(self, replacement: ir.Value) -> None:
        """Connect the consumers of `dq_node` to `replacement`. A graph output keeps its name and shape."""
        output = self.dq_node.outputs[0]
        if output.is_graph_output():
            replacement.name, replacement.shape, output.name = output.name, output.shape, f"{output.name}.old"
        output.replace_all_uses_with(replacement, replace_graph_outputs=True)

    def _add_initializer(self, suffix: str, array: NDArray[Any]) -> ir.Value:
        assert self.dq_node.graph is not None
        return add_constant(self.dq_node.graph, f"{self.dq_node.name}.{suffix}", np.asarray(array))


def is_quantized(model: ir.Model) -> bool:
    """Whether `model` quantizes at least one activation. Raises ExportError for an unsupported quantization format."""
    return any(tensor.activation is not None for tensor in _find_quantized_tensors(model))


def remove_qdq_nodes(model: ir.Model) -> ir.Model:
    """Replace, in place, each quantized activation with a Clip and each quantized constant with its float values."""
    for tensor in reversed(_find_quantized_tensors(_widen_fp16_scales(model))):
        tensor.replace_uses(tensor.insert_float_equivalent())
    return model


def bypass_activation_qdq(model: ir.Model, nodes: Collection[ir.Node]) -> None:
    """Remove, in place and without clipping, each activation's Q/DQ pair whose DequantizeLinear is in `nodes`."""
    for tensor in reversed(_find_quantized_tensors(model)):
        if tensor.activation is not None and tensor.dq_node in nodes:
            name, dtype = f"{tensor.dq_node.name}.Identity", tensor.dq_node.outputs[0].dtype
            tensor.replace_uses(insert_before(tensor.dq_node, "Identity", [tensor.activation], name, dtype))


def measure_int8_mac_fraction(model: ir.Model, input_shape: tuple[int, ...]) -> float:
    """Return the fraction of MACs (multiply-accumulates) in layers whose two operands are both quantized."""
    costs = measure_layer_costs(model, input_shape)
    int8_layers = [
        get_name(node) for node in model.graph if node.name in costs and all(map(_is_dequantized, node.inputs[:2]))
    ]
    return compute_mac_fraction(int8_layers, costs)


def import_qdq_model(writer: BundleWriter, model: ir.Model, fp32_nodes: Collection[str]) -> None:
    """Add `model` to the bundle as each target's INT8 graph. `fp32_nodes` are not converted to FP16 for TensorRT."""
    mac_fraction = measure_int8_mac_fraction(model, writer.manifest.description.input_shape)
    graph_records = {}
    for target in QuantizationTarget:
        # Serializing removes the replaced nodes, and parsing infers the types of the new ones.
        converted = parse_model(serialize_model(_convert_qdq_nodes(model.clone(), target)))
        content = serialize_model(convert_float_precision(converted, target, fp32_nodes))
        filename = get_model_filename(Precision.INT8, target)
        writer.add_file(filename, content, made_from=get_model_filename(Precision.FP32))
        graph_records[target] = QuantizedGraphRecord(filename, round(mac_fraction, 4))
    writer.add_calibration_record(CalibrationRecord(METHOD_PREQUANTIZED, graph_records))
    log.info("Using the model's existing Q/DQ scales: %.0f%% of MACs are in INT8", 100 * mac_fraction)
    asymmetric_count = sum(
        bool(tensor.zero_point.any()) for tensor in _find_quantized_tensors(model) if not tensor.is_bias
    )
    if asymmetric_count:
        log.warning(
            "TensorRT requires zero points of 0, so %d asymmetric ranges are widened to symmetric ones in its graph.",
            asymmetric_count,
        )


def _convert_qdq_nodes(model: ir.Model, target: QuantizationTarget) -> ir.Model:
    for tensor in reversed(_find_quantized_tensors(_widen_fp16_scales(model))):
        if not tensor.is_bias:
            tensor.replace_uses(tensor.insert_quantized_equivalent(target))
        elif target != QuantizationTarget.ONNXRUNTIME:  # only ONNX Runtime takes int32 biases
            tensor.replace_uses(tensor.insert_float_equivalent())
    return model


def _widen_fp16_scales(model: ir.Model) -> ir.Model:
    """Convert `model` to FP32 in place if a scale is FP16, since the tensors around a Q/DQ pair have its dtype."""
    scales = (node.inputs[1] for node in model.graph if node.op_type == "DequantizeLinear")
    if not any(scale and scale.dtype == FLOAT16 for scale in scales):
        return model
    for value in ir.convenience.create_value_mapping(model.graph).values():
        value.type = copy.copy(value.type)  # a cloned model shares its type objects with the original
    return convert_to_fp32(model)


def _is_dequantized(value: ir.Value | None) -> bool:
    """Whether `value` comes from DequantizeLinear nodes, directly or through data-movement operators."""
    producer = value.producer() if value else None
    if producer and producer.op_type == "Transpose":  # a linear layer's weights are transposed after dequantization
        return _is_dequantized(producer.inputs[0])
    if value and (sources := get_passthrough_inputs(value)):
        return all(map(_is_dequantized, sources))
    return producer is not None and producer.op_type == "DequantizeLinear"


def _find_quantized_tensors(model: ir.Model) -> list[_QuantizedTensor]:
    for node in model.graph:
        if node.op_type.startswith(("QLinear", "DynamicQuantize")) or node.op_type.endswith("Integer"):
            raise ExportError(
                f"The graph is quantized with {node.op_type} (node {node.name}), which TensorRT does not support.",
                remedy=_REMEDY,
            )
    return [_parse_dq_node(node) for node in model.graph if node.op_type == "DequantizeLinear"]


def _parse_dq_node(node: ir.Node) -> _QuantizedTensor:
    def create_error(detail: str) -> ExportError:
        return ExportError(f"Cannot import the DequantizeLinear node {node.name}: {detail}.", remedy=_REMEDY)

    quantized_input, scale_input, zero_point_input = (*node.inputs, None)[:3]
    assert quantized_input is not None
    dtype = zero_point_input.dtype if zero_point_input else quantized_input.dtype
    if dtype not in _UNSIGNED_OFFSETS:
        raise create_error(f"its input has the dtype {dtype}; expected INT8, UINT8 or INT32")
    scale = get_constant(scale_input)
    zero_point = get_constant(zero_point_input) if zero_point_input else np.zeros(() if scale is None else scale.shape)
    if scale is None or zero_point is None:
        raise create_error("its scale or zero point is computed at run time; expected constants")
    if scale.dtype not in (np.float32, np.float16) or scale.ndim > 1:
        raise create_error(f"its scale is {scale.ndim}-D {scale.dtype}; expected a scalar or 1-D float32 or float16")
    scale = scale.astype(np.float32)
    scale, zero_point = scale.squeeze(), zero_point.squeeze().astype(np.int64) - _UNSIGNED_OFFSETS[dtype]

    # PyTorch's exporter inserts Cast nodes between QuantizeLinear and DequantizeLinear.
    while (producer := quantized_input.producer()) and producer.op_type == "Cast" and producer.inputs[0]:
        quantized_input = producer.inputs[0]
    float_input = producer.inputs[0] if producer and producer.op_type == "QuantizeLinear" else None
    array = get_constant(float_input or quantized_input)
    if array is None:
        if float_input is None:
            raise create_error(f"its input {quantized_input.name} is neither a constant nor a QuantizeLinear's output")
        if scale.ndim:
            raise create_error(f"it has {len(scale)} scales for an activation; expected one per-tensor scale")
        return _QuantizedTensor(node, scale, zero_point, activation=float_input)

    axis = _get_axis(node)
    if float_input:
        quantized_values = _quantize_constant(array, scale, zero_point, axis)
    else:
        quantized_values = array.astype(np.int64) - _UNSIGNED_OFFSETS[dtype]
    constant = (quantized_values - _align_to_axis(zero_point, axis, array.ndim)) * _align_to_axis(
        scale, axis, array.ndim
    )
    return _QuantizedTensor(
        node, scale, zero_point, constant=constant.astype(np.float32), is_bias=dtype == ir.DataType.INT32
    )


def _get_axis(dq_node: ir.Node) -> int:
    return dq_node.attributes.get_int("axis", 1)


def _quantize_constant(
    array: NDArray[Any], scale: Float32Array, zero_point: NDArray[np.int64], axis: int
) -> NDArray[Any]:
    """Return the quantized values of `array`, from -128 to 127, in a float dtype."""
    unshifted = np.rint(array / _align_to_axis(scale, axis, array.ndim))
    return np.asarray((unshifted + _align_to_axis(zero_point, axis, array.ndim)).clip(-128, 127))


def _align_to_axis(parameters: NDArray[Any], axis: int, rank: int) -> NDArray[Any]:
    """Reshape per-channel `parameters` to broadcast along `axis` of an array with `rank` dimensions."""
    return parameters.reshape(-1, *[1] * (rank - 1 - axis % rank)) if parameters.ndim else parameters

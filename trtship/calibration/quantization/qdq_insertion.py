"""Inserting the Q/DQ nodes of a `QdqPlacement` into a graph, with calibrated scales and quantized weights."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from trtship.bundle import QuantizationTarget
from trtship.calibration.quantization.gptq import QuantizedWeight
from trtship.calibration.quantization.layers import get_bias, get_output_channel_axis, get_weights
from trtship.calibration.quantization.qdq_placement import ISOLATION_OP, QdqPlacement
from trtship.calibration.quantization.ranges import QuantParams
from trtship.graphs.editing import WEIGHTED_OPS, get_constant, get_name, get_passthrough_inputs, set_constant
from trtship.graphs.fp16 import round_scales_to_fp16
from trtship.graphs.overflow import FP16_MIN_NORMAL
from trtship.graphs.qdq import convert_float_precision, insert_dequantized_constant, insert_qdq_pair, round_scales
from trtship.types import Float32Array

_MIN_SCALE = 1e-12
_INT32_LIMITS = (-(2**31), 2**31 - 128)  # the upper limit is the largest float32 that fits in int32


def insert_qdq_nodes(
    model: ir.Model,
    target: QuantizationTarget,
    placement: QdqPlacement,
    activation_params: Mapping[str, QuantParams],
    weights: Mapping[str, QuantizedWeight],
    fp32_nodes: Collection[str],
) -> ir.Model:
    """Convert `model`, in place, to `target`'s INT8 graph.

    `activation_params` is keyed by tensor name and `weights` by layer name. `fp32_nodes` compute in FP32, on
    unquantized inputs.
    """
    graph = model.graph
    for node in list(graph):
        if node.name in placement.layers:
            input_scale = activation_params[get_name(node.inputs[0])].scale
            _replace_layer_parameters(node, target, input_scale, weights[get_name(node)])
    values = ir.convenience.create_value_mapping(graph)
    node_indices = {node: index for index, node in enumerate(graph)}
    for name in placement.tensors:
        uses = [
            use for use in values[name].uses() if use.node.name not in fp32_nodes and use.node.op_type != ISOLATION_OP
        ]
        uses.sort(key=lambda use: node_indices[use.node])
        # OpenVINO would execute a redundant Q/DQ pair as a separate pass over the tensor.
        if not uses or (target == QuantizationTarget.OPENVINO and _is_already_quantized(values[name], fp32_nodes)):
            continue
        params = activation_params[name]
        dequantized = insert_qdq_pair(
            uses[0].node, values[name], target, max(params.scale, _MIN_SCALE), params.zero_point, name=name
        )
        for consumer, input_index in uses:
            consumer.replace_input_with(input_index, dequantized)
    IdentityEliminationPass()(model)
    return convert_float_precision(model, target, fp32_nodes)


def compute_weight_scales(layer: ir.Node, target: QuantizationTarget, input_scale: float) -> tuple[Float32Array, int]:
    """Return the scale of each output channel's weights, and the maximum quantized value (127, or 63 for 7 bits)."""
    weights, bias = get_weights(layer), get_bias(layer)
    # Without VNNI, OpenVINO sums pairs of products in int16. Pixels span all of uint8, and would saturate that sum with
    # 8-bit weights.
    needs_7_bits = target == QuantizationTarget.OPENVINO and _is_first_layer(layer)
    max_quantized_value = 63 if needs_7_bits else 127
    scales = np.abs(weights).max(axis=tuple(range(1, weights.ndim))) / max_quantized_value
    if target == QuantizationTarget.ONNXRUNTIME and bias is not None:
        # The quantized bias of a channel with near-zero weights would otherwise overflow int32.
        scales = np.maximum(scales, np.abs(bias) / input_scale / 2**30)
    scales = np.where(scales > 0, scales, 1)
    # Every target uses the FP16 value of a scale in FP16's normal range, so that they can share one GPTQ result.
    target_scales = round_scales(np.maximum(scales, _MIN_SCALE), target)
    return np.where(scales >= FP16_MIN_NORMAL, round_scales_to_fp16(scales), target_scales), max_quantized_value


def _is_first_layer(layer: ir.Node) -> bool:
    """Whether no weighted layer precedes `layer`, whose input is then pixels, possibly normalized or rearranged."""
    pending, visited = [layer], {layer}
    while pending:
        for node in set(pending.pop().predecessors()) - visited:
            if node.op_type in WEIGHTED_OPS:
                return False
            pending.append(node)
            visited.add(node)
    return True


def _is_already_quantized(value: ir.Value, fp32_nodes: Collection[str]) -> bool:
    """Whether `value` comes from a data-movement operator whose inputs are all quantized with `value`'s scale."""
    sources = get_passthrough_inputs(value)
    return (
        bool(sources)
        and get_name(value.producer()) not in fp32_nodes
        and all(get_constant(source) is None for source in sources)
    )


def _replace_layer_parameters(
    layer: ir.Node, target: QuantizationTarget, input_scale: float, weight: QuantizedWeight
) -> None:
    """Give `layer` its quantized weights and corrected bias. The bias is int32 for ONNX Runtime, otherwise float."""
    axis, bias = get_output_channel_axis(layer), get_bias(layer)
    if layer.op_type != "MatMul":
        bias = np.asarray((0 if bias is None else bias) - weight.bias_correction, np.float32)
        layer.resize_inputs(3)
        set_constant(layer, 2, bias)
    quantized_weights = np.moveaxis(weight.quantized_values, 0, axis)
    layer.replace_input_with(
        1, insert_dequantized_constant(layer, quantized_weights, weight.scales, name=f"{layer.name}.weights", axis=axis)
    )
    if target == QuantizationTarget.ONNXRUNTIME and bias is not None:
        bias_scales = weight.scales * np.float32(input_scale)
        quantized_bias = np.round(bias / bias_scales).clip(*_INT32_LIMITS).astype(np.int32)
        layer.replace_input_with(
            2, insert_dequantized_constant(layer, quantized_bias, bias_scales, name=f"{layer.name}.bias", axis=0)
        )

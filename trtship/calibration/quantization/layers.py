"""Reading the parameters of convolutions and linear layers, and selecting the layers to quantize."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtship.graphs.cost import LayerCost
from trtship.graphs.editing import FLOAT32, get_constant, get_name

_NEGLIGIBLE_MAC_FRACTION = 0.05


def get_output_channel_axis(layer: ir.Node) -> int:
    """Return the output-channel axis of the weights as the graph stores them."""
    return 0 if layer.op_type == "Conv" or layer.attributes.get_int("transB") else 1


def get_weights(layer: ir.Node) -> NDArray[Any]:
    """Return the layer's constant weights, with the output channels moved to axis 0."""
    weights = get_constant(layer.inputs[1])
    assert weights is not None
    return np.moveaxis(weights, get_output_channel_axis(layer), 0)


def get_bias(layer: ir.Node) -> NDArray[Any] | None:
    return get_constant(layer.inputs[2]) if len(layer.inputs) > 2 else None


def find_quantizable_layers(graph: ir.Graph, costs: dict[str, LayerCost], fp32_nodes: Collection[str]) -> set[str]:
    """Return the names of the layers that support INT8 and benefit from it, except those in `fp32_nodes`."""
    total_mac_count = sum(cost.mac_count for cost in costs.values())

    def should_quantize(layer: ir.Node) -> bool:
        cost = costs[get_name(layer)]
        # Quantizing a small layer after global pooling, such as a classifier head or a squeeze-and-excitation gate,
        # risks accuracy and saves no time.
        is_negligible = cost.position_count == 1 and cost.mac_count < _NEGLIGIBLE_MAC_FRACTION * total_mac_count
        # A depthwise convolution never mixes channels, so their ranges diverge too far for one per-tensor scale.
        return _is_supported_layer(layer) and not (is_negligible or _is_depthwise(layer) or layer.name in fp32_nodes)

    return {get_name(node) for node in graph if node.name in costs and should_quantize(node)}


def _is_supported_layer(layer: ir.Node) -> bool:
    """Whether `layer` multiplies an FP32 activation by constant weights, and adds at most a constant 1-D bias."""
    activation, weight_input, *bias_inputs = layer.inputs
    weights = get_constant(weight_input)
    if layer.op_type == "ConvTranspose" or weights is None or get_constant(activation) is not None:
        return False
    is_supported = all(layer.attributes.get_float(name, 1) == 1 for name in ("alpha", "beta"))
    is_supported &= not layer.attributes.get_int("transA") and (layer.op_type == "Conv" or weights.ndim == 2)
    for bias in map(get_constant, bias_inputs):
        is_supported &= bias is not None and bias.shape == (weights.shape[get_output_channel_axis(layer)],)
    return is_supported and layer.outputs[0].dtype == FLOAT32


def _is_depthwise(layer: ir.Node) -> bool:
    weights = get_constant(layer.inputs[1])
    return layer.attributes.get_int("group", 1) > 1 and weights is not None and weights.shape[1] == 1

"""Equalizing the channel ranges of activations, without changing the function that the graph computes.

An activation has one per-tensor scale, so a channel with a small amax uses few quantized values. Each channel is
multiplied by a gain in its producer's parameters, and divided by it in its consumers' weights. This is the rescaling
of cross-layer equalization (Nagel et al., 2019) when the producer is a convolution, and of SmoothQuant (Xiao et al.,
2023) when it is a layer norm. Unlike in both, the gains depend only on the activations' amax and not on the weights'
ranges, and they are capped.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtship.calibration.quantization.layers import get_output_channel_axis
from trtship.graphs.editing import get_constant, get_name, set_constant
from trtship.graphs.runner import GraphRunner
from trtship.runtime.cpu import get_worker_count, parallel_map
from trtship.types import Float32Array

# By producer. A ReLU channel that is near zero during calibration can be large on other images, where a high gain
# would cause clipping. No ReLU follows a layer norm, so its channels' amax is more reliable.
_MAX_GAINS = {"Conv": 2, "LayerNormalization": 8}
_SCALE_EQUIVARIANT_OPS = ("Relu", "LeakyRelu", "MaxPool")  # f(gain * x) == gain * f(x) for a positive gain


@dataclass(frozen=True)
class _EqualizationGroup:
    producer: ir.Node
    consumers: list[ir.Node]

    def compute_channel_amax(self, activation: Float32Array) -> Float32Array:
        channels = np.moveaxis(activation, 1 if self.producer.op_type == "Conv" else -1, 0)
        reduced_axes = tuple(range(1, activation.ndim))
        return np.asarray(np.maximum(channels.max(axis=reduced_axes), -channels.min(axis=reduced_axes)))


def equalize_channels(model: ir.Model, layers: Collection[str], inputs: Iterable[Float32Array]) -> None:
    """Equalize, in place, the input activations of the nodes named in `layers`, by their channel amax on `inputs`."""
    groups = [
        _EqualizationGroup(node, consumers)
        for node in model.graph
        if (consumers := _find_rescalable_consumers(node, layers))
    ]
    if not groups:
        return
    runner = GraphRunner.with_named_outputs(
        model, [get_name(group.consumers[0].inputs[0]) for group in groups], concurrent_calls=get_worker_count()
    )
    amax_by_image = parallel_map(
        lambda batch: list(map(_EqualizationGroup.compute_channel_amax, groups, runner(batch))), inputs
    )
    for group, group_amax_by_image in zip(groups, zip(*amax_by_image, strict=True), strict=True):
        amax = np.max(group_amax_by_image, axis=0)
        if amax.max() > 0 and np.isfinite(amax).all():
            # The square root moves only half of the imbalance into the consumers' weights (SmoothQuant's alpha = 0.5).
            gains = np.sqrt(amax.max() / np.maximum(amax, amax.max() / _MAX_GAINS[group.producer.op_type] ** 2))
            for input_index in range(1, len(group.producer.inputs)):
                _scale_constant(group.producer, input_index, 0, gains)
            for consumer in group.consumers:
                _scale_constant(consumer, 1, 1 - get_output_channel_axis(consumer), 1 / gains)


def _find_rescalable_consumers(producer: ir.Node, layers: Collection[str]) -> list[ir.Node]:
    """Return the layers that can undo a per-channel gain on `producer`'s output, or [] if it cannot be rescaled.

    All of them must be in `layers`, ungrouped, and consume the same tensor. Every node between `producer` and them
    must commute with the gain, and no other node or graph output may depend on the rescaled tensors.
    """
    parameters = [get_constant(value) for value in producer.inputs[1:]]
    if producer.op_type not in _MAX_GAINS or any(array is None for array in parameters) or parameters[0] is None:
        return []
    is_conv = producer.op_type == "Conv"
    if not is_conv and (parameters[0].ndim != 1 or producer.attributes.get_int("axis", -1) != -1):
        return []
    rescaled_values, consumer_inputs = [producer.outputs[0]], {}
    intermediate_nodes: list[ir.Node] = []
    for value in rescaled_values:
        for node, input_index in value.uses():
            if node.name in layers and input_index == 0 and (node.op_type == "Conv") == is_conv:
                consumer_inputs[node] = value
            elif not (
                node.op_type in _SCALE_EQUIVARIANT_OPS if is_conv else _preserves_last_axis(node, len(parameters[0]))
            ):
                return []
            elif node not in intermediate_nodes:
                intermediate_nodes.append(node)
                rescaled_values.append(node.outputs[0])
    has_unscaled_concat_input = any(
        node.op_type == "Concat" and not set(node.inputs) <= set(rescaled_values) for node in intermediate_nodes
    )
    if (
        has_unscaled_concat_input
        or any(node.attributes.get_int("group", 1) > 1 for node in consumer_inputs)
        or len(set(consumer_inputs.values())) != 1
        or any(value.is_graph_output() for value in rescaled_values)
    ):
        return []
    return list(consumer_inputs)


def _preserves_last_axis(node: ir.Node, channel_count: int) -> bool:
    """Whether `node` only rearranges or pads the leading axes, as Swin's window partitioning and shifting do."""
    shape, arguments = node.outputs[0].shape, [get_constant(value) for value in node.inputs[1:] if value]
    if shape is None or len(shape) == 0 or shape[-1] != channel_count:
        return False
    rank = len(shape)
    if node.op_type == "Transpose":
        return node.attributes.get_ints("perm", [0])[-1] == rank - 1
    if node.op_type == "Slice":
        return len(arguments) > 2 and arguments[2] is not None and rank - 1 not in arguments[2] % rank
    if node.op_type == "Pad":
        return len(arguments) == 1 and arguments[0] is not None and not arguments[0][rank - 1 :: rank].any()
    return node.op_type in ("Reshape", "Concat")


def _scale_constant(node: ir.Node, input_index: int, axis: int, factors: Float32Array) -> None:
    array = get_constant(node.inputs[input_index])
    assert array is not None
    set_constant(node, input_index, array * factors.reshape(-1, *[1] * (array.ndim - 1 - axis)))

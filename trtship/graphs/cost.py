"""The compute and memory cost of each weighted layer in a graph."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtship.graphs.editing import WEIGHTED_OPS, get_constant, get_name
from trtship.graphs.runner import GraphRunner

# A GPU or a CPU executes about this many MACs in the time that it takes to read or write one tensor element.
_MACS_PER_ELEMENT = 40


@dataclass(frozen=True)
class LayerCost:
    """The cost of one layer for one image."""

    mac_count: int
    position_count: int  # the number of pixels or tokens that the weights are applied to
    element_count: int  # the size of the input tensor plus that of the output tensor

    @property
    def int8_saving(self) -> float:
        """The estimated time that INT8 saves, in MACs. A timing would make the quantized graph machine-dependent."""
        return self.mac_count + _MACS_PER_ELEMENT * self.element_count


def measure_layer_costs(model: ir.Model, input_shape: tuple[int, ...]) -> dict[str, LayerCost]:
    """Return the cost of each weighted layer, by node name. `input_shape` excludes the batch axis.

    Tensor shapes come from running the graph, because shape inference loses them at reshapes of the batch axis.
    """
    nodes = [node for node in model.graph if node.op_type in WEIGHTED_OPS]
    if not nodes:
        return {}
    tensor_names = sorted(
        {get_name(value) for node in nodes for value in _get_layer_tensors(node) if get_constant(value) is None}
    )
    # On a CPU without VNNI, the Q/DQ fusion of ONNX Runtime 1.22 to 1.24 fails if INT8 weights are graph outputs.
    runner = GraphRunner.with_named_outputs(model, tensor_names, simulate_int8=True)
    tensors = runner(np.zeros((1, *input_shape), np.float32))
    shapes = {name: tensor.shape for name, tensor in zip(tensor_names, tensors, strict=True)}
    shapes |= {
        name: array.shape
        for name, value in model.graph.initializers.items()
        if (array := get_constant(value)) is not None
    }
    return {
        get_name(node): _compute_layer_cost(node, *(shapes[get_name(value)] for value in _get_layer_tensors(node)))
        for node in nodes
    }


def compute_mac_fraction(layers: Iterable[str], costs: Mapping[str, LayerCost]) -> float:
    """Return the MACs of the nodes named in `layers`, as a fraction of all the MACs in `costs`."""
    return sum(costs[name].mac_count for name in layers) / max(sum(cost.mac_count for cost in costs.values()), 1)


def _get_layer_tensors(node: ir.Node) -> tuple[ir.Value | None, ...]:
    """Return the layer's input, weights and output."""
    return *node.inputs[:2], node.outputs[0]


def _compute_layer_cost(
    node: ir.Node, input_shape: tuple[int, ...], weight_shape: tuple[int, ...], output_shape: tuple[int, ...]
) -> LayerCost:
    element_count = math.prod(input_shape) + math.prod(output_shape)
    if node.op_type.startswith("Conv"):
        position_count = math.prod((output_shape if node.op_type == "Conv" else input_shape)[2:])
        return LayerCost(position_count * math.prod(weight_shape), position_count, element_count)
    return LayerCost(math.prod(output_shape) * input_shape[-1], math.prod(output_shape[:-1]), element_count)

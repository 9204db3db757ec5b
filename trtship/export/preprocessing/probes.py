"""Reading the input of a model's first layers, in an ONNX graph or in a PyTorch module."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from trtship.export.prequantized import remove_qdq_nodes
from trtship.export.sources.loaded_model import LoadedModel
from trtship.graphs.editing import WEIGHTED_OPS, get_constant
from trtship.graphs.runner import GraphRunner
from trtship.types import Float32Array

_WEIGHTED_MODULES = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)
_BATCH_NORM_MODULES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)


class BatchNormProbe(NamedTuple):
    inputs: list[Float32Array]  # one per batch, each (images, channels, ...)
    running_mean: Float32Array
    running_variance: Float32Array


class _LayerReachedError(Exception):
    """Ends a forward pass at the probed layer. The arguments are the layer and its input."""


def probe_first_weighted_layer(model: LoadedModel, batches: Sequence[Float32Array]) -> list[Float32Array] | None:
    """Return the input of the first convolution or linear layer for each batch of one, or None if there is none."""
    if model.graph:
        probe = _probe_graph(model.graph, WEIGHTED_OPS, batches)
        return probe[1] if probe else None
    module_probe = _probe_module(model.module, _WEIGHTED_MODULES, batches)
    return module_probe[1] if module_probe else None


def probe_first_batch_norm(model: LoadedModel, batches: Sequence[Float32Array]) -> BatchNormProbe | None:
    """Return the first BatchNorm's input for each batch of one, or None if no BatchNorm has running statistics."""
    inputs: list[Float32Array] = []
    mean = variance = None
    if model.graph:
        if graph_probe := _probe_graph(model.graph, ("BatchNormalization",), batches):
            node, inputs = graph_probe
            mean, variance = map(get_constant, node.inputs[3:5])
    elif module_probe := _probe_module(model.module, _BATCH_NORM_MODULES, batches):
        layer, inputs = module_probe
        if layer.running_mean is not None:
            mean, variance = layer.running_mean.numpy(), layer.running_var.numpy()
    return None if mean is None or variance is None else BatchNormProbe(inputs, mean, variance)


def _probe_graph(
    graph: ir.Model, op_types: Sequence[str], batches: Sequence[Float32Array]
) -> tuple[ir.Node, list[Float32Array]] | None:
    graph = remove_qdq_nodes(graph.clone())
    image = graph.graph.inputs[0]
    node = next((node for node in graph.graph if node.op_type in op_types), None)
    if node is None or node.inputs[0] is None:
        return None
    if node.inputs[0] is image:
        return node, list(batches)
    batch_size = image.shape[0] if image.shape and isinstance(image.shape[0], int) else 1
    graph.graph.outputs[:] = [node.inputs[0]]
    try:
        runner = GraphRunner.with_named_outputs(graph, [str(node.inputs[0].name)])
        return node, [runner(batch.repeat(max(batch_size, 1), axis=0))[0] for batch in batches]
    except Exception:  # the export reports a graph that cannot run
        return None


def _probe_module(
    module: nn.Module, layer_types: tuple[type[nn.Module], ...], batches: Sequence[Float32Array]
) -> tuple[Any, list[Float32Array]] | None:
    def stop_forward(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        raise _LayerReachedError(layer, arguments[0].float().numpy())

    layer, inputs = None, []
    with ExitStack() as hooks, torch.no_grad(), suppress(Exception):  # the export reports a module that cannot run
        for submodule in module.modules():
            if isinstance(submodule, layer_types):
                hooks.enter_context(submodule.register_forward_pre_hook(stop_forward))
        for batch in batches if any(isinstance(item, layer_types) for item in module.modules()) else ():
            try:
                module(torch.from_numpy(np.array(batch)))
            except _LayerReachedError as reached:
                layer, layer_input = reached.args
                inputs.append(layer_input)
    return (layer, inputs) if len(inputs) == len(batches) else None

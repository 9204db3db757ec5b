"""Matching the outputs of a source module and of its graph to a `ModelSpec`, by adding or removing unit axes."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from torch import nn

from trtship.bundle import ModelSpec
from trtship.errors import ExportError
from trtship.export.tracing import run_eager
from trtship.graphs.editing import FLOAT32, add_constant, get_name, set_constant
from trtship.types import Float32Array


def run_batch(module: nn.Module, batch: Float32Array) -> list[Float32Array]:
    """Return the outputs of `module`, even if it fails on one image because `squeeze()` removes the batch axis."""
    try:
        return run_eager(module, batch)
    except ExportError:
        if len(batch) > 1:
            raise
    return [output.reshape(2, -1)[:1] for output in run_eager(module, batch.repeat(2, axis=0))]


def run_module(module: nn.Module, batch: Float32Array, spec: ModelSpec) -> list[Float32Array]:
    """Return the outputs of `module` in the shapes of `spec.outputs`. An output of another size is unchanged."""
    return [
        output.reshape(len(batch), *shape) if output.size == len(batch) * math.prod(shape) else output
        for output, shape in zip(run_batch(module, batch), spec.outputs.values(), strict=True)
    ]


def reshape_graph_outputs(model: ir.Model, spec: ModelSpec, actual_shapes: Sequence[Sequence[object] | None]) -> None:
    """Append a Reshape to each output whose entry in `actual_shapes`, which include the batch axis, is not `spec`'s."""
    graph = model.graph
    for index, (shape, actual_shape) in enumerate(zip(spec.outputs.values(), actual_shapes, strict=True)):
        if not actual_shape or len(actual_shape) != len(shape) + 1:
            value = graph.outputs[index]
            output = ir.val(get_name(value), FLOAT32, ir.Shape(["batch", *shape]))
            value.name = f"{output.name}.source"
            target_shape = add_constant(graph, f"{output.name}.{index}.shape", np.array([-1, *shape], np.int64))
            graph.append(ir.node("Reshape", [value, target_shape], outputs=[output], name=f"{output.name}.reshape"))
            graph.outputs[index] = output


def set_squeeze_axes(model: ir.Model) -> None:
    """Restrict each Squeeze without axes to its static unit axes, so that it keeps a batch axis of size 1."""
    for node in list(model.graph):
        value = node.inputs[0] if node.op_type == "Squeeze" and not any(node.inputs[1:]) else None
        if value is None or value.shape is None or value.shape.is_static():
            continue
        if axes := [axis for axis, size in enumerate(value.shape) if size == 1]:
            node.resize_inputs(2)
            set_constant(node, 1, np.array(axes, np.int64))
        else:  # an empty list of axes would also remove the batch axis
            node.op_type = "Identity"
            node.resize_inputs(1)

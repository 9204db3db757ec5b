"""Choosing the smallest change that makes a graph correct at every batch size."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from trtship.graphs.batching.vectorization import vectorize_graph
from trtship.graphs.editing import get_constant, set_constant
from trtship.types import Float32Array

log = logging.getLogger(__name__)


def generate_repaired_graphs(
    model: ir.Model, group: Float32Array, batch_axes: Sequence[int]
) -> Iterator[tuple[ir.Model, bool]]:
    """Yield copies of `model` for a dynamic batch size, least changed first. Only the last is correct by construction.

    Each comes with whether it is vectorized. `vectorize_graph` describes the arguments, and the outputs in that case.
    """
    yield _copy_batch_dimension_in_reshapes(model.clone()), False
    log.info("The graph's nodes depend on batch size %d, so it is vectorized for other batch sizes.", len(group))
    yield vectorize_graph(model.clone(), group, batch_axes, pad_batch=False), True
    if len(group) > 1:
        log.warning(
            "The graph runs on groups of %d images, so smaller batches are padded. Export the model with batch size 1 "
            "or a dynamic batch axis for a lower latency.",
            len(group),
        )
        yield vectorize_graph(model.clone(), group, batch_axes, pad_batch=True), True


def _copy_batch_dimension_in_reshapes(model: ir.Model) -> ir.Model:
    """Replace the static batch size in each target shape with 0, which makes Reshape copy the input's dimension."""
    image_shape = model.graph.inputs[0].shape
    for node in model.graph:
        if node.op_type == "Reshape" and (shape := get_constant(node.inputs[1])) is not None and shape.all():
            input_shape = node.inputs[0] and node.inputs[0].shape
            if image_shape and input_shape and len(shape) and 0 < shape[0] == input_shape[0] == image_shape[0]:
                set_constant(node, 1, np.array([0, *shape[1:]], np.int64))
                node.attributes.pop("allowzero", None)
    return model

"""Finding the first PyTorch modules whose outputs an exported graph does not reproduce."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from trtship.export.module_outputs import run_batch
from trtship.graphs.compare import MAX_REPORTED_MISMATCHES, LayerMismatch, get_finite_or_none
from trtship.graphs.editing import FLOAT32, parse_model
from trtship.graphs.runner import GraphRunner
from trtship.runtime.parity import compute_relative_error
from trtship.types import Float32Array


def find_module_mismatches(
    module: nn.Module, content: bytes, batch: Float32Array, tolerance: float
) -> list[LayerMismatch]:
    """Return the first submodules whose output on `batch` matches no tensor of the graph within `tolerance`.

    Export renames and fuses layers, so each output is compared with every tensor of the same shape.
    """
    model = parse_model(content)
    values = [value for node in model.graph for value in node.outputs if value.dtype == FLOAT32]
    tensors_by_shape = defaultdict(list)
    for tensor in (batch, *GraphRunner.with_marked_outputs(model, values)(batch)):
        tensors_by_shape[tensor.shape].append(tensor)
    graph_outputs = GraphRunner(content)(batch)
    comparisons: list[tuple[str, str, float]] = []

    def record_error(name: str, submodule: nn.Module, _: object, output: object) -> None:
        if isinstance(output, torch.Tensor) and output.dtype == torch.float32 and tensors_by_shape[tuple(output.shape)]:
            expected = output.numpy()
            candidates = tensors_by_shape[expected.shape] if name else graph_outputs
            error = min(compute_relative_error(expected, candidate) for candidate in candidates)
            comparisons.append((name or "forward()", type(submodule).__name__, error))

    with ExitStack() as hooks:
        for name, submodule in module.named_modules():
            hooks.enter_context(submodule.register_forward_hook(partial(record_error, name)))
        run_batch(module, batch)
    # A convolution fused with its batch norm has no tensor in the graph, so the next module must mismatch as well.
    next_errors = [error for _, _, error in comparisons[1:]] + [float("inf")]
    mismatches = [
        LayerMismatch(name, class_name, get_finite_or_none(error))
        for (name, class_name, error), next_error in zip(comparisons, next_errors, strict=False)
        if min(error, next_error) > tolerance
    ]
    return mismatches[:MAX_REPORTED_MISMATCHES]

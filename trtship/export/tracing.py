"""Running a PyTorch module eagerly, and tracing it to ONNX."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, nn

from trtship.bundle import ModelSpec
from trtship.bundle.input_spec import INPUT_NAME
from trtship.errors import ExportError, summarize_exception
from trtship.graphs.editing import OPSET, cast_outputs_to_fp32, strip_metadata
from trtship.types import Float32Array

_MAX_WEIGHT_BYTES = 2_000_000_000  # an ONNX file is one protobuf message, which is limited to 2 GiB


def flatten_nested(output: object) -> list[Tensor]:
    """Return the tensors in a model's nested tuples, lists and dicts, in the order of the exported graph's outputs."""
    if isinstance(output, Tensor):
        return [output]
    if not (isinstance(output, tuple | list | dict) and output):
        raise ExportError(
            f"The model's output contains a {type(output).__name__}; expected a tensor, or a non-empty tuple, list or "
            "dict of tensors.",
            remedy="Wrap the model in a module that returns only tensors.",
        )
    items = output.values() if isinstance(output, dict) else output
    return [tensor for item in items for tensor in flatten_nested(item)]


def extract_tensors(output: object) -> list[Tensor]:
    """Flatten a model's nested `output` into a list of float32 tensors."""
    return [tensor.float() for tensor in flatten_nested(output)]


def run_eager(module: nn.Module, batch: Float32Array) -> list[Float32Array]:
    """Return the flattened outputs of `module`. Raises ExportError if it fails or an output is not finite."""
    try:
        with torch.no_grad():
            nested_output = module(torch.from_numpy(batch.copy()))
    except Exception as error:
        raise ExportError(
            f"The model fails on an input of shape {batch.shape}: {summarize_exception(error)}.",
            remedy="Check --size, and that the model accepts any batch size.",
        ) from error
    outputs = extract_tensors(nested_output)
    if not all(output.isfinite().all() for output in outputs):
        raise ExportError(
            "The source model returns NaN or infinity.", remedy="Use a checkpoint from before training diverged."
        )
    return [output.numpy() for output in outputs]


def trace_module(module: nn.Module, spec: ModelSpec) -> ir.Model:
    """Export `module` to ONNX with a dynamic batch axis and the output names of `spec`."""
    if (weight_bytes := sum(weight.nbytes for weight in module.parameters())) > _MAX_WEIGHT_BYTES:
        raise ExportError(
            f"The model has {weight_bytes / 1e9:.2f} GB of weights; an ONNX file is limited to 2 GB.",
            remedy="Use a smaller model.",
        )
    example = torch.zeros(2, *spec.input_shape)  # torch.export specializes a dimension of size 1 to a constant
    return export_to_onnx(module, args=(example,), output_names=list(spec.outputs), dynamic_shapes=({0: "batch"},))


def export_to_onnx(model: nn.Module | torch.export.ExportedProgram, **options: Any) -> ir.Model:
    """Call `torch.onnx.export` with `options`. Return the graph with float32 outputs and without metadata."""
    try:
        with suppress_diagnostics():
            program = torch.onnx.export(
                model,
                input_names=[INPUT_NAME],
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
                custom_translation_table={torch.ops.aten.adaptive_max_pool2d.default: _translate_adaptive_max_pool},
                **options,
            )
    except Exception as error:
        raise _to_export_error(error) from error
    assert program is not None
    return cast_outputs_to_fp32(strip_metadata(program.model))


def _translate_adaptive_max_pool(x: Any, output_size: Sequence[int]) -> tuple[Any, ...]:
    """Express `adaptive_max_pool2d`, for which PyTorch has no ONNX translation, with a MaxPool.

    If the windows along an axis are irregular, a Gather first lays them out consecutively, and pads each to the same
    length by repeating its last element. The exporter removes the nodes of the second output, the indices, if unused.
    """
    op: Any = opset18  # its annotations describe scripted functions, and reject the values of a traced one
    if tuple(output_size) == (1, 1):
        flattened = op.Reshape(x, [0] * (len(x.shape) - 2) + [1, -1])
        return op.ReduceMax(x, [-2, -1]), op.ArgMax(flattened, axis=-1)
    input_size, is_unbatched = x.shape[-2:], len(x.shape) == 3
    x = op.Unsqueeze(x, [1]) if is_unbatched else x
    kernel_shape, strides, positions = [], [], np.arange(np.prod(input_size)).reshape(input_size)
    for axis, length, window_count in zip((-2, -1), input_size, output_size, strict=True):
        starts = np.arange(window_count) * length // window_count
        ends = -(-np.arange(1, window_count + 1) * length // window_count)
        kernel_size = int((ends - starts).max())
        steps = set(np.diff(starts).tolist()) or {kernel_size}
        if (ends - starts != kernel_size).any() or len(steps) > 1 or 0 in steps:
            indices = np.minimum(starts[:, None] + np.arange(kernel_size), ends[:, None] - 1).ravel()
            x = op.Gather(x, op.Constant(value=ir.tensor(indices)), axis=4 + axis)
            positions, steps = positions.take(indices, axis), {kernel_size}
        kernel_shape.append(kernel_size)
        strides.append(steps.pop())
    values, offsets = op.MaxPool(x, kernel_shape=kernel_shape, strides=strides)
    outputs = values, op.Gather(op.Constant(value=ir.tensor(positions.ravel())), op.Mod(offsets, positions.size))
    return tuple(op.Squeeze(output, [1]) for output in outputs) if is_unbatched else outputs


@contextmanager
def suppress_diagnostics() -> Iterator[None]:
    """Suppress logging, warnings and stderr. PyTorch's exporter emits internal warnings, and the graph on failure."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _to_export_error(error: BaseException) -> ExportError:
    while error.__cause__:
        error = error.__cause__
    if match := re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(error)):
        return ExportError(
            f"The operator {match[1]} is not supported by the ONNX exporter.",
            remedy="Replace it in the model, or move it out of forward().",
        )
    return ExportError(
        f"PyTorch cannot trace the model: {summarize_exception(error)}.",
        remedy="forward() must not branch on input values or the batch size. Run with --verbose for the traceback.",
    )

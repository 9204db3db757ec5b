"""Running a model on sample inputs to inspect the shapes and the value range of its outputs."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from trtship.bundle import InputSpec
from trtship.errors import ExportError
from trtship.export.module_outputs import run_batch
from trtship.export.samples import generate_probe_inputs, load_sample_inputs
from trtship.types import Float32Array

_PROBE_GAINS = (1, -8)  # -8 gives inputs far outside the range of any image


def compute_raw_outputs(module: nn.Module, input_spec: InputSpec) -> list[Float32Array]:
    """Run `module` on a batch of two sample images. Raises ExportError if an output has no leading batch axis."""
    batch = np.concatenate(load_sample_inputs(input_spec)[:2])
    outputs = run_batch(module, batch)
    if any(output.squeeze().shape[:1] != (len(batch),) for output in outputs):
        shapes = " and ".join(str(output.shape) for output in outputs)
        raise ExportError(
            f"The model returns {shapes} for batch size {len(batch)}.",
            remedy="Each output's first axis must be the batch axis.",
        )
    return [output.reshape(output.shape[output.shape.index(len(batch)) :]) for output in outputs]


def compute_sample_outputs(module: nn.Module, input_spec: InputSpec) -> list[Float32Array]:
    """Return `compute_raw_outputs`, as (batch, classes) if the only output is that apart from its unit axes."""
    outputs = compute_raw_outputs(module, input_spec)
    if len(outputs) == 1 and outputs[0].squeeze().ndim <= 2:
        return [outputs[0].reshape(len(outputs[0]), -1)]
    return outputs


def compute_single_output(module: nn.Module, input_spec: InputSpec, rank: int) -> Float32Array:
    """Return the model's only output with rank `rank`, by removing unit axes. Raises ExportError if that fails."""
    outputs = (compute_sample_outputs if rank == 2 else compute_raw_outputs)(module, input_spec)
    while len(outputs) == 1 and outputs[0].ndim > rank and 1 in outputs[0].shape:
        outputs = [outputs[0].squeeze(outputs[0].shape.index(1))]
    if len(outputs) != 1 or outputs[0].ndim != rank:
        raise ExportError(
            f"The model returns {format_output_shapes(outputs)}; expected one tensor: (batch, classes) for a "
            "classifier, or (batch, boxes, values) or (batch, values, boxes) with --task detect.",
            remedy="For other outputs, pass --task raw.",
        )
    return outputs[0]


def format_output_shapes(outputs: Sequence[Float32Array]) -> str:
    return " and ".join(f"({', '.join(map(str, ('batch', *output.shape[1:])))})" for output in outputs)


def are_outputs_probabilities(module: nn.Module, input_spec: InputSpec) -> bool:
    """Whether the first output stays within [0, 1] on all probe inputs, even amplified ones, unlike logits."""
    batches = (batch * gain for batch in generate_probe_inputs(input_spec, ()) for gain in _PROBE_GAINS)
    return all(((scores := run_batch(module, batch)[0]) >= 0).all() and scores.max() <= 1 for batch in batches)


def is_softmax_output(scores: Float32Array) -> bool:
    """Whether `scores`, shaped (batch, classes), has at least two classes and each row sums to 1."""
    return scores.shape[1] > 1 and np.allclose(scores.sum(axis=1), 1, atol=1e-4)

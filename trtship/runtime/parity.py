"""The relative error between two networks' raw outputs."""

from collections.abc import Sequence

import numpy as np

from trtship.bundle import ModelSpec, Precision
from trtship.runtime.postprocess import get_postprocessor_type
from trtship.types import Float32Array

TOLERANCE = {Precision.FP32: 1e-3, Precision.FP16: 3e-2, Precision.INT8: 0.1}


def compute_output_error(expected: Sequence[Float32Array], actual: Sequence[Float32Array], spec: ModelSpec) -> float:
    """The largest RMS error of any image and output, relative to the RMS of `expected`. NaN gives infinity.

    If the network sorts or selects its rows, they are matched before they are compared.
    """
    if [output.shape for output in expected] != [output.shape for output in actual]:
        return float("inf")
    return compute_flattened_output_error(flatten_outputs(expected, spec), flatten_outputs(actual, spec), spec)


def flatten_outputs(outputs: Sequence[Float32Array], spec: ModelSpec) -> list[Float32Array]:
    """One (batch, values) array for each part of `outputs` that is compared separately."""
    return [part.reshape(len(part), -1) for part in get_postprocessor_type(spec).split_outputs(outputs, spec)]


def compute_flattened_output_error(
    expected: Sequence[Float32Array], actual: Sequence[Float32Array], spec: ModelSpec
) -> float:
    """`compute_output_error` for the results of `flatten_outputs`, or for the same columns of both."""
    if not all(np.isfinite(part).all() for part in actual):
        return float("inf")
    task = get_postprocessor_type(spec)
    min_norm = task.get_min_output_norm(spec)
    return max(
        min(
            max(compute_relative_error(*pair, min_norm) for pair in alignment)
            for alignment in task.align_outputs(expected_parts, actual_parts, spec)
        )
        for expected_parts, actual_parts in zip(zip(*expected, strict=True), zip(*actual, strict=True), strict=True)
    )


def compute_relative_error(expected: Float32Array, actual: Float32Array, min_norm: float = 1e-12) -> float:
    """`|actual - expected| / max(|expected|, min_norm)` in the L2 norm. Infinity for a shape mismatch or a NaN."""
    if expected.shape != actual.shape or not np.isfinite(actual).all():
        return float("inf")
    reference = expected.astype(np.float64)
    return float(np.linalg.norm(actual - reference) / max(np.linalg.norm(reference), min_norm))

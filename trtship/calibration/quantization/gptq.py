"""GPTQ weight quantization (Frantar et al., 2022) with act-order, followed by bias correction.

Weight columns, one per layer input, are quantized in sequence. The remaining columns compensate for the error so far,
to the extent that the Hessian shows their inputs to be correlated. This differs from the paper in three ways:

- The Hessian is block-diagonal (see `HessianAccumulator`).
- Each layer's Hessian comes from the FP32 model's activations, not from those of the layers already quantized.
- The update uses the Cholesky factor of the Hessian in reverse column order. This is equivalent to the paper's
  factor of the inverse Hessian, and needs no inversion.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trtship.calibration.quantization.hessians import HessianAccumulator
from trtship.types import Float32Array

_DAMPING = 0.02  # added to the Hessian's diagonal, as a fraction of its mean; weaker correlations may be sampling noise


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    quantized_values: NDArray[np.int8]  # with the output channels on axis 0
    scales: Float32Array  # one per output channel
    bias_correction: Float32Array  # the mean error of each output channel, to subtract from the bias
    equivalent_input_mse: float  # the variance of white input noise that would cause the same output error


def quantize_weights_gptq(
    weights: Float32Array, scales: Float32Array, max_quantized_value: int, accumulator: HessianAccumulator
) -> QuantizedWeight:
    """Quantize `weights` symmetrically to integers from `-max_quantized_value` to `max_quantized_value`.

    `weights` has the output channels on axis 0, and `scales` has one entry per output channel.
    """
    input_means, hessians = accumulator.compute_moments()
    group_count, block_size = accumulator.group_count, accumulator.block_size
    weight_matrix = weights.reshape(len(weights), -1)
    outputs_per_group = len(weight_matrix) // group_count

    def split_blocks(matrix: Float32Array) -> Float32Array:
        """Reshape (outputs, inputs per group) to (Hessian blocks, block_size, outputs_per_group)."""
        grouped = matrix.reshape(group_count, outputs_per_group, -1, block_size)
        return grouped.transpose(0, 2, 3, 1).reshape(len(hessians), block_size, -1)

    quantized = _quantize_blocks(split_blocks(weight_matrix / scales[:, None]), hessians, max_quantized_value)
    quantized = quantized.reshape(group_count, -1, block_size, outputs_per_group)
    quantized = quantized.transpose(0, 3, 1, 2).reshape(weight_matrix.shape)
    errors = quantized * scales[:, None] - weight_matrix
    bias_correction = errors.reshape(group_count, -1, weight_matrix.shape[1]) @ input_means.reshape(group_count, -1, 1)
    squared_output_error = np.vdot(hessians @ split_blocks(errors), split_blocks(errors))
    return QuantizedWeight(
        quantized.astype(np.int8).reshape(weights.shape),
        scales,
        bias_correction.ravel(),
        float(squared_output_error / (np.vdot(weight_matrix, weight_matrix) or 1)),
    )


def _quantize_blocks(scaled_weights: Float32Array, hessians: Float32Array, max_quantized_value: int) -> Float32Array:
    """Round `scaled_weights`, of shape (blocks, columns, outputs), with error compensation inside each block.

    With the factorization H = L L^T, the output error is a sum of one squared term per column, and each term depends
    only on that column and the later ones. Each column is rounded to minimize its term, starting from the last.
    """
    block_size = hessians.shape[1]
    diagonals = np.einsum("bii->bi", hessians)
    # Act-order: the loop runs backwards, so columns are quantized in decreasing order of the Hessian's diagonal.
    order = np.argsort(diagonals, axis=1, kind="stable")
    block_indices = np.arange(len(hessians))[:, None]
    damped_hessians = hessians[block_indices[:, :, None], order[:, :, None], order[:, None, :]].astype(np.float64)
    damped_hessians += np.eye(block_size) * (_DAMPING * diagonals.mean(axis=1)[:, None, None] + 1e-20)
    cholesky = np.linalg.cholesky(damped_hessians)
    feedback = np.ascontiguousarray((cholesky / np.einsum("bii->bi", cholesky)[:, None]).mT, np.float32)
    sorted_weights = scaled_weights[block_indices, order]
    quantized, residuals = np.empty_like(sorted_weights), np.empty_like(sorted_weights)
    for column in reversed(range(block_size)):
        compensation = (feedback[:, column, None, column + 1 :] @ residuals[:, column + 1 :])[:, 0]
        rounded = np.rint(sorted_weights[:, column] + compensation)
        quantized[:, column] = rounded.clip(-max_quantized_value, max_quantized_value)
        residuals[:, column] = sorted_weights[:, column] - quantized[:, column]
    return np.asarray(quantized[block_indices, np.argsort(order, axis=1)])

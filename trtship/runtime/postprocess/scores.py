"""Activation functions and ranking, shared by the tasks."""

import numpy as np

from trtship.types import Float32Array, IndexArray

MAX_ARGMAX_PASSES = 16  # up to this count, repeated argmax is faster than a sort


def softmax(logits: Float32Array) -> Float32Array:
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=-1, keepdims=True))


def sigmoid(logits: Float32Array) -> Float32Array:
    # float32 exp differs in its last bit between libraries. Rounded from float64, NumPy and CUDA agree.
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits.astype(np.float64))), np.float32)


def select_top_k(scores: Float32Array, count: int) -> IndexArray:
    """For each row of finite `scores`, the indices of the `count` highest, in descending order.

    Ties are ordered by index.
    """
    row_count, width = scores.shape
    if count <= min(MAX_ARGMAX_PASSES, width):
        remaining, indices = scores.flatten(), np.empty((count, row_count), np.intp)
        rows, row_starts = remaining.reshape(scores.shape), np.arange(0, remaining.size, width)
        for column in indices:
            remaining[rows.argmax(1, column) + row_starts] = -np.inf
        return np.ascontiguousarray(indices.T)
    # Unique integer keys sort several times faster than a stable argsort. The subtraction also maps -0.0 to 0.0.
    bits = np.subtract(0, scores, dtype=np.float32).view(np.int32)
    sortable_bits = bits ^ (bits >> 31 & 0x7FFFFFFF)  # int32 values with the order of the floats
    keys = sortable_bits.astype(np.int64) << 32 | np.arange(width)
    keys.sort()
    return np.asarray(keys[:, :count] & 0xFFFFFFFF, np.intp)

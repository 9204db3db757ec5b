"""Estimating the Hessian of a layer's squared output error with respect to its weights, for GPTQ."""

import math

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from trtship.calibration.quantization.layers import get_weights
from trtship.types import Float32Array

_MAX_BLOCK_SIZE = 576  # inputs per Hessian block; the limit keeps time and memory linear in the number of weights
_TOTAL_PATCH_COUNT = 4096  # per layer, over all images
_PATCH_BATCH_SIZE = 256


class HessianAccumulator:
    """Accumulates E[x] and the diagonal blocks of H = E[x x^T] over a layer's input patches x.

    A patch holds the inputs of one output position (an im2col row), in the order of the flattened weights. A block
    has `block_size` inputs: the whole kernel window of one or more channels in the same convolution group.
    """

    def __init__(self, layer: ir.Node, image_count: int) -> None:
        weight_shape = get_weights(layer).shape
        self._layer, self._kernel_shape = layer, weight_shape[2:]
        self._patches_per_image = math.ceil(_TOTAL_PATCH_COUNT / image_count)
        self.group_count = layer.attributes.get_int("group", 1)
        channel_count, kernel_area = weight_shape[1], math.prod(self._kernel_shape)
        divisors = [count for count in range(2, _MAX_BLOCK_SIZE // kernel_area + 1) if channel_count % count == 0]
        self.block_size = max(divisors, default=1) * kernel_area
        self._block_count = self.group_count * channel_count * kernel_area // self.block_size
        self._outer_product_sums = np.zeros((self._block_count, self.block_size, self.block_size), np.float32)
        self._input_sums, self._patch_count = np.zeros(self._block_count * self.block_size), 0
        self._pending_patches: list[Float32Array] = []

    def sample_patches(self, activation: Float32Array, seed: int) -> Float32Array:
        """Return random patches of one image's input `activation`, one per row. Thread-safe."""
        rng, attributes = np.random.default_rng(seed), self._layer.attributes
        if self._layer.op_type != "Conv":
            rows = activation.reshape(-1, activation.shape[-1])
            return rows[rng.choice(len(rows), min(len(rows), self._patches_per_image), replace=False)]
        rank = len(self._kernel_shape)
        strides, dilations = (np.array(attributes.get_ints(name, [1] * rank)) for name in ("strides", "dilations"))
        window_shape = (np.array(self._kernel_shape) - 1) * dilations + 1
        pads = np.reshape(attributes.get_ints("pads", [0] * 2 * rank), (2, rank))
        if attributes.get_string("auto_pad", "").startswith("SAME"):
            pads = np.array([(window_shape - 1) // 2, window_shape // 2])
        padded = np.pad(activation, [(0, 0), (0, 0), *pads.T]) if pads.any() else activation
        windows = sliding_window_view(padded, tuple(window_shape), tuple(range(2, 2 + rank)))
        slices = tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))
        windows = np.moveaxis(windows[slices], 1, 1 + rank)  # (batch, *output positions, channels, *kernel)
        position_count = math.prod(windows.shape[: 1 + rank])
        indices = rng.choice(position_count, min(position_count, self._patches_per_image), replace=False)
        return windows[np.unravel_index(indices, windows.shape[: 1 + rank])].reshape(len(indices), -1)

    def add_patches(self, patches: Float32Array) -> None:
        """Accumulate the result of `sample_patches`. Not thread-safe."""
        self._pending_patches.append(patches)
        if sum(map(len, self._pending_patches)) >= _PATCH_BATCH_SIZE:
            self._flush_patches()

    def compute_moments(self) -> tuple[Float32Array, Float32Array]:
        """Return the mean of each input, and the Hessian blocks with the shape (blocks, block_size, block_size)."""
        self._flush_patches()
        input_means = (self._input_sums / self._patch_count).astype(np.float32)
        return input_means, np.asarray(self._outer_product_sums / self._patch_count, np.float32)

    def _flush_patches(self) -> None:
        if self._pending_patches:
            patches, self._pending_patches = np.concatenate(self._pending_patches), []
            self._input_sums += patches.sum(axis=0)
            self._patch_count += len(patches)
            blocks = np.split(patches, self._block_count, axis=1)
            for outer_product_sum, block in zip(self._outer_product_sums, blocks, strict=True):
                outer_product_sum += block.T @ block

"""Activation histograms, and the calibration methods that select a scale and a zero point from them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter
from scipy.special import expit, rel_entr

from trtship.calibration.options import Method
from trtship.errors import CalibrationError
from trtship.types import Float32Array, Float64Array

# A value's bin index is the upper 16 bits of its float32 encoding. The bins are therefore fixed, less than 1% wide and
# cover every magnitude, so histograms merge exactly and need no range in advance.
_BIN_COUNT = 1 << 16
with np.errstate(invalid="ignore"):
    _BIN_CENTRES = (np.arange(_BIN_COUNT, dtype=np.uint32) << 16 | 0x8000).view(np.float32).astype(np.float64)
_MIN_SAMPLE_SIZE = 20_000  # values per tensor per image; a smaller tensor is counted in full
_SAMPLING_STRIDES = (1, 3, 11, 13, 17, 23, 31, 43, 61, 89, 127)  # primes: a divisor of the width would skip columns
_PERCENTILE = 99.99
_ENTROPY_BIN_COUNT = 2048
_MEDIAN_FILTER_SIZE = 129


class ActivationFunction(NamedTuple):
    function: Callable[[Float64Array], Float64Array]
    negative_limits: tuple[float, ...]  # candidate magnitudes for the lower bound of its input's range, ascending


# These are nearly constant for large negative inputs, so the quantization range of their input can exclude those.
SATURATING_ACTIVATIONS = {
    "HardSwish": ActivationFunction(lambda x: x * np.clip(x / 6 + 0.5, 0, 1), (3,)),
    "SiLU": ActivationFunction(lambda x: x * expit(x), (4.5, 6, 7.5)),
}
_IDENTITY = ActivationFunction(np.asarray, (np.inf,))


@dataclass(frozen=True)
class QuantParams:
    """Per-tensor parameters, where `value = (quantized_value - zero_point) * scale`, and the error that they cause."""

    scale: float
    zero_point: int
    rounding_mse: float = 0
    clipping_mse: float = 0


@dataclass(frozen=True, eq=False)
class HistogramSample:
    """The bin indices of every `stride`-th value of one tensor, and the exact minimum and maximum of all its values."""

    bin_indices: NDArray[np.uint16]
    stride: int
    min_value: float
    max_value: float

    @classmethod
    def from_tensor(cls, tensor: Float32Array) -> Self:
        """Raises CalibrationError if `tensor` contains NaN or infinity."""
        min_value, max_value = float(tensor.min()), float(tensor.max())
        if not np.isfinite([min_value, max_value]).all():
            raise CalibrationError(
                "An activation of the FP32 model contains NaN or infinity on a calibration image.",
                remedy="Check the model's weights for non-finite or very large values.",
            )
        stride = max(stride for stride in _SAMPLING_STRIDES if stride == 1 or tensor.size >= stride * _MIN_SAMPLE_SIZE)
        return cls((tensor.reshape(-1)[::stride].view(np.uint32) >> 16).astype(np.uint16), stride, min_value, max_value)


@dataclass
class TensorHistogram:
    """The distribution of a tensor's values. The range from `min_value` to `max_value` always includes 0."""

    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(_BIN_COUNT, np.int64))
    min_value: float = 0.0
    max_value: float = 0.0

    @property
    def amax(self) -> float:
        return max(-self.min_value, self.max_value)

    def add_sample(self, sample: HistogramSample) -> None:
        self.min_value, self.max_value = min(self.min_value, sample.min_value), max(self.max_value, sample.max_value)
        np.add.at(self.counts, sample.bin_indices, sample.stride)

    def __add__(self, other: "TensorHistogram") -> "TensorHistogram":
        return TensorHistogram(
            self.counts + other.counts, min(self.min_value, other.min_value), max(self.max_value, other.max_value)
        )

    def compute_params(
        self, method: Method, *, symmetric: bool, clipping_weight: float = 1, activation_function: str | None = None
    ) -> QuantParams:
        """Return the candidate of `method` that minimizes `rounding_mse + clipping_weight * clipping_mse`.

        The parameters are for int8 with zero point 0 if `symmetric`, and otherwise for uint8. `activation_function`
        is the key in `SATURATING_ACTIVATIONS` of the tensor's consumer; errors are then measured at its output.
        """
        function, negative_limits = SATURATING_ACTIVATIONS[activation_function] if activation_function else _IDENTITY
        amax = max(min(-self.min_value, negative_limits[-1]), self.max_value)
        if amax == 0:
            return QuantParams(1.0, 0)
        values, probabilities = self._compute_distribution(-negative_limits[-1] - 2)
        thresholds = _compute_thresholds(method, amax, np.abs(np.maximum(values, -amax)), probabilities)
        # One row per candidate. Subsampling keeps their number constant when each is paired with every negative limit.
        thresholds = thresholds[:: len(negative_limits), None]
        if symmetric:
            scales, zero_points, qmin, qmax = thresholds / 127, np.zeros_like(thresholds), -128, 127
        else:
            limits = (
                [np.full_like(thresholds, limit) for limit in negative_limits] if activation_function else [thresholds]
            )
            negative_extents = np.minimum(np.concatenate(limits), -self.min_value)
            positive_extents = np.tile(np.minimum(thresholds, self.max_value), (len(negative_limits), 1))
            scales = (positive_extents + negative_extents) / 255
            zero_points, qmin, qmax = np.round(negative_extents / scales), 0, 255
        rounded = np.round(values / scales)
        clipped = np.clip(rounded, qmin - zero_points, qmax - zero_points)
        squared_errors = (function(clipped * scales) - function(values)) ** 2
        clipping_mse = (squared_errors * (clipped != rounded)) @ probabilities
        rounding_mse = squared_errors @ probabilities - clipping_mse
        best_index = np.argmin(rounding_mse + clipping_weight * clipping_mse)
        return QuantParams(
            float(scales[best_index, 0]),
            int(zero_points[best_index, 0]),
            float(rounding_mse[best_index]),
            float(clipping_mse[best_index]),
        )

    def compute_clipping_mse(self, threshold: float) -> float:
        """Return the mean squared error of clipping the values to [-threshold, threshold]."""
        values, probabilities = self._compute_distribution(-np.inf)
        return float(np.maximum(np.abs(values) - threshold, 0) ** 2 @ probabilities)

    def _compute_distribution(self, lower_bound: float) -> tuple[Float64Array, Float64Array]:
        """Return the distinct values, clipped below at `lower_bound`, and their probabilities.

        For speed, values are merged at a resolution of amax / 16384, which is much finer than a typical scale.
        """
        nonempty_bins, resolution = np.flatnonzero(self.counts), self.amax / (1 << 14)
        values = np.clip(_BIN_CENTRES[nonempty_bins], max(self.min_value, lower_bound), self.max_value)
        values, value_indices = np.unique(np.round(values / resolution) * resolution, return_inverse=True)
        return values, np.bincount(value_indices, self.counts[nonempty_bins]) / self.counts.sum()


def _compute_thresholds(
    method: Method, amax: float, magnitudes: Float64Array, probabilities: Float64Array
) -> Float64Array:
    """Return the candidate clipping thresholds: a geometric series for the MSE methods, and one for the others."""
    if method in (Method.AUTO, Method.MSE):
        return amax * np.geomspace(1, 1 / 64, 193)
    threshold = amax
    if method == Method.PERCENTILE:
        threshold = float(np.percentile(magnitudes, _PERCENTILE, weights=probabilities, method="inverted_cdf")) or amax
    elif method == Method.ENTROPY and magnitudes.any():
        threshold = amax * _find_entropy_threshold(magnitudes / amax, probabilities)
    return np.array([min(threshold, amax)])


def _find_entropy_threshold(magnitudes: Float64Array, probabilities: Float64Array) -> float:
    """Return the threshold that minimizes the KL divergence of quantizing `magnitudes`, in [0, 1], to 128 values.

    This is TensorRT's entropy calibration, except that zeros are dropped, the histogram is median-filtered, and only
    every 16th threshold is tried.
    """
    # Zero is exact at any threshold. A large value's bin spans several linear bins, so the CDF is interpolated.
    order = np.argsort(magnitudes)[np.count_nonzero(magnitudes == 0) :]
    bin_edges = np.linspace(0, 1, _ENTROPY_BIN_COUNT + 1)
    histogram = np.diff(np.interp(bin_edges, magnitudes[order], probabilities[order].cumsum()))
    # Filter out spikes, such as letterbox padding or SiLU's minimum. A repeated value loses no information to rounding,
    # but the divergence penalizes it, and would shrink the threshold until it had a quantized value to itself.
    histogram = median_filter(histogram, _MEDIAN_FILTER_SIZE, mode="mirror")
    if not histogram.any():
        return 1

    def compute_divergence(bin_count: int) -> float:
        quantized_values, in_range = np.arange(bin_count) * 128 // bin_count, histogram[:bin_count]
        reference = np.append(in_range[:-1], histogram[bin_count - 1 :].sum())
        bin_means = np.bincount(quantized_values, in_range) / np.maximum(np.bincount(quantized_values, in_range > 0), 1)
        candidate = bin_means[quantized_values] * (reference > 0)
        if not candidate.any():
            return np.inf
        return float(rel_entr(reference / reference.sum(), candidate / candidate.sum() + 1e-12).sum())

    return min(range(_ENTROPY_BIN_COUNT, 127, -16), key=compute_divergence) / _ENTROPY_BIN_COUNT

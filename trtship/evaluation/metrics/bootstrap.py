"""Confidence intervals for the difference between two models, by a paired percentile bootstrap over the images.

A resample is a row of image weights: the number of times that each image was drawn.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trtship.bundle import Verdict
from trtship.types import Float32Array, Float64Array

Statistic = Callable[[Float32Array], Float64Array]  # maps (resamples, images) weights to one value per resample

_BATCH_COUNT, _BATCH_SIZE = 20, 50  # 1,000 resamples, in batches to bound memory


@dataclass(frozen=True)
class ConfidenceInterval:
    """A point estimate and its 95% confidence interval."""

    value: float
    low: float
    high: float
    image_count: int

    @classmethod
    def from_bootstrap(cls, distribution: Float64Array, image_count: int) -> Self:
        """Take the percentiles of a result of `run_bootstrap`, extended if needed to include the point estimate."""
        value, (low, high) = float(distribution[0]), np.percentile(distribution[1:], [2.5, 97.5]).tolist()
        return cls(value, min(low, value), max(high, value), image_count)

    def ensure_margin(self, margin: float) -> Self:
        """Return an interval that extends at least `margin` below and above `value`."""
        return replace(self, low=min(self.low, self.value - margin), high=max(self.high, self.value + margin))

    def get_verdict(self, max_drop: float) -> Verdict:
        """Compare this interval of an accuracy drop with `max_drop`. It is inconclusive if it contains `max_drop`."""
        if self.high <= max_drop:
            return Verdict.MET
        return Verdict.MISSED if self.low > max_drop else Verdict.INCONCLUSIVE

    def estimate_required_images(self, max_drop: float) -> int | None:
        """Return the image count at which the interval would exclude `max_drop`, since its width goes as 1/sqrt(n).

        Returns None if the verdict is already conclusive, or if `value` equals `max_drop`.
        """
        if self.get_verdict(max_drop) != Verdict.INCONCLUSIVE or math.isclose(self.value, max_drop, abs_tol=1e-3):
            return None
        margin = (self.high if self.value < max_drop else self.low) - self.value
        return max(self.image_count + 1, math.ceil(self.image_count * (margin / (max_drop - self.value)) ** 2))


def run_bootstrap(statistic: Statistic, image_count: int) -> Float64Array:
    """Return `statistic` on the original sample, followed by its value on each resample.

    The seed is fixed, so the results of two calls with the same `image_count` are paired.
    """
    rng, probabilities = np.random.default_rng(0), np.full(image_count, 1 / image_count)
    batches = (rng.multinomial(image_count, probabilities, _BATCH_SIZE).astype(np.float32) for _ in range(_BATCH_COUNT))
    return np.concatenate([statistic(create_unit_weights(image_count)), *map(statistic, batches)])


def create_unit_weights(image_count: int) -> Float32Array:
    """Return the (1, images) weights of the original sample, in which every image counts once."""
    return np.ones((1, image_count), np.float32)


def pad_weights(weights: Float32Array, image_count: int) -> Float32Array:
    """Extend `weights` to `image_count` columns. The added images are not resampled, and have weight 1."""
    return np.pad(weights, [(0, 0), (0, image_count - weights.shape[1])], constant_values=1)


def compute_weighted_mean(values: Iterable[float], weights: Float32Array) -> Float64Array:
    """Return the mean of the per-image `values` for each row of `weights`."""
    return np.asarray(weights @ np.fromiter(values, np.float64) / weights.sum(axis=1))

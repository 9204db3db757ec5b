"""Evaluation of models that return raw tensors. They have no accuracy metric, so relative error takes its role."""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from trtship.bundle import ModelSpec
from trtship.errors import DatasetError
from trtship.evaluation.datasets import Dataset, Split
from trtship.evaluation.metrics.bootstrap import Statistic
from trtship.evaluation.tasks.interface import DatasetScores, Estimator, TaskEvaluator
from trtship.runtime.parity import compute_relative_error
from trtship.runtime.results import Result
from trtship.types import Float32Array, Float64Array, IndexArray

_MAX_SAMPLE_SIZE = 1 << 16  # values per output
_MIN_NORM = 1e-6


class RelativeErrorEstimator(Estimator):
    """The drop is the RMS over the images of the outputs' relative L2 error, in percent."""

    def summarize_outputs(self, outputs: Sequence[Float32Array]) -> list[Float32Array]:
        """Take a fixed random sample of each output, since the summaries of all images stay in memory."""
        return [output.ravel()[_get_sample_indices(output.size)] for output in outputs]

    def compute_error(self, expected: Sequence[Float32Array], actual: Sequence[Float32Array]) -> float:
        """The largest squared relative error of any output. An output with NaN or infinity has an error of 100%."""
        errors = (compute_relative_error(*pair, _MIN_NORM) for pair in zip(expected, actual, strict=True))
        return max(error if math.isfinite(error) else 1.0 for error in errors) ** 2

    def score_informativeness(self, expected: Sequence[Float32Array]) -> float:
        return 1

    def create_drop_statistic(self, expected: Sequence[Sequence[Float32Array]], errors: Float64Array) -> Statistic:
        return lambda weights: 100 * np.sqrt(weights @ errors / len(errors))


class RawEvaluator(TaskEvaluator):
    metric_name = "% of the outputs"
    default_max_drop = 2.0
    default_confidence = 0.5  # raw outputs have no scores, so this is only recorded in the manifest
    matcher = None

    def read_dataset(self, path: Path, split: Split) -> Dataset:
        raise _create_unsupported_error()

    def score_results(self, results: Iterable[Result], dataset: Dataset) -> DatasetScores:
        raise _create_unsupported_error()

    def create_estimator(self, spec: ModelSpec) -> Estimator:
        return RelativeErrorEstimator()


def _create_unsupported_error() -> DatasetError:
    return DatasetError(
        "A model with task 'raw' cannot be scored against a labelled dataset.",
        remedy="Omit --data, or convert the model with another --task.",
    )


@cache
def _get_sample_indices(size: int) -> IndexArray:
    return np.sort(np.random.default_rng(0).choice(size, min(size, _MAX_SAMPLE_SIZE), replace=False))

"""The interface that each task implements for evaluation."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from trtship.bundle import ModelSpec
from trtship.evaluation.datasets import Dataset, Split
from trtship.evaluation.metrics.bootstrap import Statistic
from trtship.evaluation.metrics.class_report import TaskReport, ThresholdTargets
from trtship.runtime.results import Result
from trtship.types import Float32Array, Float64Array

OutputSummary = Any  # each estimator has its own type, which callers only pass back to it


class Estimator(Protocol):
    """Estimates the accuracy drop against FP32 from the raw outputs of both models, without ground truth.

    The fraction of changed predictions overstates the drop, since most changes are near ties that were as likely to be
    wrong as right, and it has a high variance. These estimates are smooth in the outputs, so a few dozen images are
    enough to guide the layer search. `expected` is always FP32's summary.
    """

    def summarize_outputs(self, outputs: Sequence[Float32Array]) -> OutputSummary:
        """Reduce the outputs for a batch of one image to what the other methods need. The result is a copy."""

    def compute_error(self, expected: OutputSummary, actual: OutputSummary) -> float:
        """Return the squared error on one image, which is additive over independent sources of noise."""

    def score_informativeness(self, expected: OutputSummary) -> float:
        """Return a score that is higher for images on which an error in the outputs costs more accuracy."""

    def create_drop_statistic(self, expected: Sequence[OutputSummary], errors: Float64Array) -> Statistic:
        """Return the estimated drop in points, as a function of the weights of the first `len(errors)` images.

        Further items of `expected` only extend the sample of FP32's score distribution.
        """


class DatasetScores(Protocol):
    """A model's predictions, matched with the ground truth of a dataset.

    `weights` has the shape (resamples, images), and a method that takes it returns one value per resample.
    """

    def compute_accuracy(self, weights: Float32Array) -> Float64Array:
        """Return the task's metric, from 0 to 100."""

    def compute_recall(self, weights: Float32Array, confidence: float) -> Float64Array:
        """Return the fraction of the ground truth that is predicted with a score above `confidence`."""

    def compute_secondary_metrics(self) -> dict[str, float]:
        """Return the metrics that training logs next to the task's metric, by name."""
        return {}

    def create_report(self, labels: Sequence[str], targets: ThresholdTargets) -> TaskReport:
        """Return the per-class metrics and the confusion matrix."""


class ResultMatcher(Protocol):
    """Pairs the predictions of two models on one image."""

    def supports_result(self, result: Result) -> bool:
        """Return whether `result` has the type that this matcher takes."""

    def match_scores(self, expected: Result, actual: Result) -> Float64Array:
        """Return a (predictions, 2) array of both models' scores. The score of a missing prediction is 0."""

    def compute_overlap(self, score_pairs: Float64Array) -> tuple[float, float]:
        """Return the numerator and the denominator of the agreement, given a result of `match_scores`."""


class TaskEvaluator(Protocol):
    """Everything in evaluation that depends on the task."""

    metric_name: str
    default_max_drop: float  # in points of the metric
    default_confidence: float  # the score above which an application acts on a prediction
    min_margin_images: int = 0  # the smallest margin of the drop's confidence interval, in images
    matcher: ResultMatcher | None  # None if the task's results have no scores

    def read_dataset(self, path: Path, split: Split) -> Dataset:
        """Read `split` of the dataset at `path`, with the dataset's class ids. Raises DatasetError."""

    def score_results(self, results: Iterable[Result], dataset: Dataset) -> DatasetScores:
        """Match `results`, one per image and predicted with `SCORING_OPTIONS`, with the ground truth."""

    def create_estimator(self, spec: ModelSpec) -> Estimator:
        """Return the label-free estimator for a model."""

"""Evaluation of multi-label classifiers, by mean average precision."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import expit, logit, ndtr

from trtship.bundle import ModelSpec, Task
from trtship.bundle.store import compute_sha256
from trtship.evaluation.datasets import Dataset, GroundTruth, Split, class_directories, read_box_dataset
from trtship.evaluation.metrics.average_precision import compute_mean_ap, compute_micro_recall, rank_class_scores
from trtship.evaluation.metrics.bootstrap import Statistic, create_unit_weights, pad_weights
from trtship.evaluation.metrics.class_report import ConfusionCounts, TaskReport, ThresholdTargets, create_class_report
from trtship.evaluation.tasks.classification import (
    MIN_NOISE_STD,
    TRACKED_CLASS_COUNT,
    ClassMatcher,
    LogitSummary,
    get_class_probabilities,
)
from trtship.evaluation.tasks.interface import DatasetScores, Estimator, TaskEvaluator
from trtship.runtime.results import Result
from trtship.types import Float32Array, Float64Array

_BACKGROUND_DIRECTORY = "none"  # the class directory of the images that have no label
_MIN_POSITIVE_COUNT = 0.05  # bounds the denominator of the estimate where FP32 predicts no label


class MultiLabelScores(DatasetScores):
    def __init__(self, results: Iterable[Result], dataset: Dataset) -> None:
        probabilities = np.stack([get_class_probabilities(result) for result in results])
        self._image_count = len(dataset.images)
        self._rankings = rank_class_scores(probabilities, dataset.ground_truths)

    def compute_accuracy(self, weights: Float32Array) -> Float64Array:
        return compute_mean_ap(self._rankings.values(), weights)

    def compute_recall(self, weights: Float32Array, confidence: float) -> Float64Array:
        return compute_micro_recall(self._rankings.values(), weights, confidence)

    def create_report(self, labels: Sequence[str], targets: ThresholdTargets) -> TaskReport:
        """Classes are independent, so the confusion matrix has only the diagonal and the background row and column."""
        classes = []
        confusion: ConfusionCounts = Counter()
        for class_id, ranking in self._rankings.items():
            true_positive_count, prediction_count = counts = ranking.count_predictions(targets.confidence)
            classes.append(create_class_report(labels[class_id], class_id, ranking, targets, *counts))
            confusion[class_id, class_id] = true_positive_count
            confusion[None, class_id] = prediction_count - true_positive_count
            confusion[class_id, None] = ranking.ground_truth_count - true_positive_count
        mean_ap = float(self.compute_accuracy(create_unit_weights(self._image_count))[0])
        return TaskReport(targets.confidence, {MultiLabelEvaluator.metric_name: mean_ap}, classes, confusion)


class MultiLabelEstimator(Estimator):
    """Treats each label as a binary classifier. The drop is relative to the expected number of positive labels."""

    def __init__(self, spec: ModelSpec) -> None:
        self._outputs_are_probabilities = spec.probabilities

    def summarize_outputs(self, outputs: Sequence[Float32Array]) -> LogitSummary:
        """Track the labels whose logits are closest to the decision boundary at 0."""
        output = outputs[0][0]
        logits = logit(output.clip(1e-7, 1 - 1e-7)) if self._outputs_are_probabilities else output.copy()
        return LogitSummary(logits, np.argsort(np.abs(logits), kind="stable")[:TRACKED_CLASS_COUNT])

    def compute_error(self, expected: LogitSummary, actual: LogitSummary) -> float:
        """The mean squared change in the tracked logits, and in those whose sign changed."""
        flipped_classes = np.flatnonzero((expected.logits > 0) != (actual.logits > 0))
        class_ids = np.union1d(expected.tracked_classes, flipped_classes)
        return float(((actual.logits - expected.logits)[class_ids] ** 2).mean())

    def score_informativeness(self, expected: LogitSummary) -> float:
        return float(expit(-np.abs(expected.logits)).sum())

    def create_drop_statistic(self, expected: Sequence[LogitSummary], errors: Float64Array) -> Statistic:
        """Apply Gaussian noise with each variance in `errors` to the logits of every image in `expected`.

        Below `MIN_NOISE_STD`, the drop is extrapolated in proportion to the variance.
        """
        margins = np.abs(np.array([summary.logits for summary in expected], np.float64))
        positive_counts = np.array([expit(summary.logits).sum() for summary in expected])
        flip_costs = np.tanh(margins / 2)  # |p - (1 - p)|
        drops = np.array(
            [(ndtr(-margins / max(error**0.5, MIN_NOISE_STD)) * flip_costs).sum(axis=1) for error in errors]
        )
        drops *= np.minimum(errors / MIN_NOISE_STD**2, 1)[:, None]

        def compute_drop(weights: Float32Array) -> Float64Array:
            reference_weights = pad_weights(weights, len(expected))
            total_drop = (weights @ drops * reference_weights).sum(axis=1) / len(errors)
            relative_drop = total_drop / np.maximum(reference_weights @ positive_counts, _MIN_POSITIVE_COUNT)
            return np.asarray(100 * np.minimum(relative_drop, 1))

        return compute_drop


class MultiLabelEvaluator(TaskEvaluator):
    metric_name = "mAP"
    default_max_drop = 0.5
    default_confidence = 0.5
    matcher = ClassMatcher()

    def read_dataset(self, path: Path, split: Split) -> Dataset:
        """An image's labels are the classes of its boxes, or of every class directory that contains a copy of it."""
        if dataset := read_box_dataset(path, split):
            return _merge_labels(dataset, dataset.images)
        dataset = class_directories.read_dataset(path, split)
        class_names = dataset.class_names or {}
        background_ids = [index for index, name in class_names.items() if name.casefold() == _BACKGROUND_DIRECTORY]
        return _merge_labels(dataset, [compute_sha256(image.read_bytes()) for image in dataset.images], background_ids)

    def score_results(self, results: Iterable[Result], dataset: Dataset) -> DatasetScores:
        return MultiLabelScores(results, dataset)

    def create_estimator(self, spec: ModelSpec) -> Estimator:
        return MultiLabelEstimator(spec)


def _merge_labels(dataset: Dataset, image_keys: Sequence[object], background_ids: Sequence[int] = ()) -> Dataset:
    """Keep the first image for each key, with the union of the class ids of all the images that have that key."""
    images: dict[object, Path] = {}
    class_ids: dict[object, set[int]] = {}
    for key, image, ground_truth in zip(image_keys, dataset.images, dataset.ground_truths, strict=True):
        images.setdefault(key, image)
        class_ids.setdefault(key, set()).update(ground_truth.class_id.tolist())
    ground_truths = [GroundTruth.from_class_ids(sorted(ids.difference(background_ids))) for ids in class_ids.values()]
    return replace(dataset, task=Task.MULTI_LABEL, images=list(images.values()), ground_truths=ground_truths)

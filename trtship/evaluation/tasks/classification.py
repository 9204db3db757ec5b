"""Evaluation of single-label classifiers, by top-1 accuracy."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import ndtr

from trtship.bundle import ModelSpec
from trtship.evaluation.datasets import Dataset, Split, class_directories
from trtship.evaluation.metrics.average_precision import rank_class_scores
from trtship.evaluation.metrics.bootstrap import Statistic, compute_weighted_mean, create_unit_weights, pad_weights
from trtship.evaluation.metrics.class_report import ConfusionCounts, TaskReport, ThresholdTargets, create_class_report
from trtship.evaluation.tasks.interface import DatasetScores, Estimator, ResultMatcher, TaskEvaluator
from trtship.runtime.postprocess.scores import softmax
from trtship.runtime.results import Classes, Result
from trtship.types import Float32Array, Float64Array, IndexArray

TRACKED_CLASS_COUNT = 5  # per image, in a `LogitSummary`
# In logits. With a smaller standard deviation, a small sample has too few near ties for a stable estimate.
MIN_NOISE_STD = 1.0


def get_class_probabilities(result: Result) -> Float32Array:
    """Return the probabilities in class id order. `result` must have been predicted with `top_k=ALL_CLASSES`."""
    assert isinstance(result, Classes)
    return result.confidence[np.argsort(result.class_id)]


class ClassificationScores(DatasetScores):
    def __init__(self, results: Iterable[Result], dataset: Dataset) -> None:
        self._ground_truths = dataset.ground_truths
        self._probabilities = np.stack([get_class_probabilities(result) for result in results])
        self._true_class_ids = np.concatenate([ground_truth.class_id for ground_truth in dataset.ground_truths])
        self._is_correct = self._probabilities.argmax(axis=1) == self._true_class_ids

    def compute_accuracy(self, weights: Float32Array) -> Float64Array:
        return 100 * compute_weighted_mean(self._is_correct, weights)

    def compute_recall(self, weights: Float32Array, confidence: float) -> Float64Array:
        true_class_scores = self._probabilities[np.arange(len(self._true_class_ids)), self._true_class_ids]
        return compute_weighted_mean(true_class_scores > confidence, weights)

    def create_report(self, labels: Sequence[str], targets: ThresholdTargets) -> TaskReport:
        """Precision, recall and the confusion matrix count the top-1 prediction, without a confidence threshold."""
        image_count = len(self._ground_truths)
        top5 = np.argsort(-self._probabilities, axis=1, kind="stable")[:, :5]
        confusion: ConfusionCounts = Counter(zip(self._true_class_ids.tolist(), top5[:, 0].tolist(), strict=True))
        prediction_counts = np.bincount(top5[:, 0], minlength=len(labels)).tolist()
        classes = []
        for class_id, ranking in rank_class_scores(self._probabilities, self._ground_truths).items():
            counts = confusion[class_id, class_id], prediction_counts[class_id]
            classes.append(create_class_report(labels[class_id], class_id, ranking, targets, *counts))
        metrics = {
            ClassificationEvaluator.metric_name: float(self.compute_accuracy(create_unit_weights(image_count))[0]),
            "top-5": 100 * float((top5 == self._true_class_ids[:, None]).any(axis=1).mean()),
        }
        return TaskReport(None, metrics, classes, confusion)


class ClassMatcher(ResultMatcher):
    def supports_result(self, result: Result) -> bool:
        return isinstance(result, Classes)

    def match_scores(self, expected: Result, actual: Result) -> Float64Array:
        return np.column_stack([get_class_probabilities(expected), get_class_probabilities(actual)]).astype(np.float64)

    def compute_overlap(self, score_pairs: Float64Array) -> tuple[float, float]:
        """The histogram intersection of the two score vectors, and the larger of their sums."""
        return float(score_pairs.min(axis=1).sum()), float(score_pairs.sum(axis=0).max())


@dataclass(frozen=True, eq=False)
class LogitSummary:
    logits: Float32Array  # of every class
    tracked_classes: IndexArray  # the `TRACKED_CLASS_COUNT` classes whose logits are most likely to change a prediction


class Top1Estimator(Estimator):
    """Assumes that FP32 is calibrated, so a runner-up that becomes top-1 costs the difference of the probabilities."""

    def __init__(self, spec: ModelSpec) -> None:
        self._outputs_are_probabilities = spec.probabilities

    def summarize_outputs(self, outputs: Sequence[Float32Array]) -> LogitSummary:
        """Track the top-1 class, followed by the runners-up."""
        output = outputs[0][0]
        logits = np.log(np.maximum(output, 1e-12)) if self._outputs_are_probabilities else output.copy()
        return LogitSummary(logits, np.argsort(-logits, kind="stable")[:TRACKED_CLASS_COUNT])

    def compute_error(self, expected: LogitSummary, actual: LogitSummary) -> float:
        """The mean squared change in the logit margins between FP32's top-1 class and the runners-up."""
        class_ids = np.union1d(expected.tracked_classes, actual.tracked_classes[:1])
        change = actual.logits - expected.logits
        return float(((change[class_ids] - change[expected.tracked_classes[0]]) ** 2).sum() / (len(class_ids) - 1))

    def score_informativeness(self, expected: LogitSummary) -> float:
        return float(1 - softmax(expected.logits).max())

    def create_drop_statistic(self, expected: Sequence[LogitSummary], errors: Float64Array) -> Statistic:
        """Apply Gaussian noise with each variance in `errors` to the margins of every image in `expected`.

        Below `MIN_NOISE_STD`, the drop is extrapolated in proportion to the variance.
        """
        logits = np.array([summary.logits[summary.tracked_classes] for summary in expected], np.float64)
        probabilities = np.array([softmax(summary.logits)[summary.tracked_classes] for summary in expected], np.float64)
        noise_std = np.sqrt(np.maximum(errors, MIN_NOISE_STD**2))[:, None, None]
        flip_probability = ndtr((logits[:, 1:] - logits[:, :1]) / noise_std)
        flip_probability /= np.maximum(flip_probability.sum(axis=2, keepdims=True), 1)
        drops = (flip_probability * (probabilities[:, :1] - probabilities[:, 1:])).sum(axis=2)
        drops *= np.minimum(errors / MIN_NOISE_STD**2, 1)[:, None]
        return lambda weights: 100 * (weights @ drops * pad_weights(weights, len(expected))).mean(axis=1) / len(errors)


class ClassificationEvaluator(TaskEvaluator):
    metric_name = "top-1"
    default_max_drop = 0.5
    default_confidence = 0.5
    # The rule of three: an event that n samples do not show can still have a rate of 3/n, at 95% confidence. The
    # bootstrap alone gives an interval of zero width when no prediction changes.
    min_margin_images = 3
    matcher = ClassMatcher()

    def read_dataset(self, path: Path, split: Split) -> Dataset:
        return class_directories.read_dataset(path, split)

    def score_results(self, results: Iterable[Result], dataset: Dataset) -> DatasetScores:
        return ClassificationScores(results, dataset)

    def create_estimator(self, spec: ModelSpec) -> Estimator:
        return Top1Estimator(spec)

"""Compares a model with FP32 on the same images: its accuracy drop, and the change in its scores and recall."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from trtship.bundle import ModelSpec
from trtship.evaluation.agreement import COMPARISON_OPTIONS, compute_agreement
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.metrics.bootstrap import ConfidenceInterval, run_bootstrap
from trtship.evaluation.tasks import TASK_EVALUATORS
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import Result
from trtship.types import Float32Array, Float64Array

OutputStream = Iterable[Sequence[Float32Array]]  # the raw outputs for each image, with a batch size of 1


@dataclass(frozen=True)
class OutputComparison:
    """The ratios are to FP32's values at the confidence threshold, and None if FP32 has no prediction above it."""

    drop: ConfidenceInterval
    recall_ratio: ConfidenceInterval | None
    score_ratio: float | None
    agreement: float | None


class UnlabelledReference:
    """FP32's outputs on unlabelled images. The outputs that are compared with them may cover only the first images."""

    def __init__(self, spec: ModelSpec, outputs: OutputStream, confidence: float) -> None:
        evaluator = TASK_EVALUATORS[spec.task]
        self._estimator, self._matcher = evaluator.create_estimator(spec), evaluator.matcher
        self._confidence = confidence
        self._postprocessor, self._transform = Postprocessor(spec), create_identity_transform(spec.preprocessing)
        self._options = replace(COMPARISON_OPTIONS, confidence=min(COMPARISON_OPTIONS.confidence, confidence / 2))
        self._results: list[Result] = []
        if self._matcher:
            outputs = self._collect_results(outputs, self._results)
        self.summaries = list(map(self._estimator.summarize_outputs, outputs))

    def estimate_drop(self, outputs: OutputStream) -> ConfidenceInterval:
        """Return the label-free estimate of the accuracy drop, in points of the task's metric."""
        summary_pairs = zip(self.summaries, map(self._estimator.summarize_outputs, outputs), strict=False)
        errors = np.array([self._estimator.compute_error(*pair) for pair in summary_pairs])
        statistic = self._estimator.create_drop_statistic(self.summaries, errors)
        return ConfidenceInterval.from_bootstrap(run_bootstrap(statistic, len(errors)), len(errors))

    def compare(self, outputs: OutputStream) -> OutputComparison:
        """Estimate the drop, and compare the post-processed results. Without scores, agreement is 1 - drop / 100."""
        if not self._matcher:
            drop = self.estimate_drop(outputs)
            return OutputComparison(drop, None, None, max(1 - drop.value / 100, 0))
        actual_results: list[Result] = []
        drop = self.estimate_drop(self._collect_results(outputs, actual_results))
        image_count = len(actual_results)
        expected_results = self._results[:image_count]
        score_pairs = list(map(self._matcher.match_scores, expected_results, actual_results))
        score_sums = np.concatenate([pairs[pairs.max(axis=1) > self._confidence] for pairs in score_pairs]).sum(axis=0)
        # FP32's score serves as the probability that a prediction is a true positive.
        true_positive_counts = np.array([pairs[:, 0] @ (pairs > self._confidence) for pairs in score_pairs])
        expected_counts, actual_counts = (
            run_bootstrap(counts.__rmatmul__, image_count) for counts in true_positive_counts.T
        )
        return OutputComparison(
            drop=drop,
            recall_ratio=_compute_ratio_interval(actual_counts, expected_counts, image_count),
            score_ratio=float(score_sums[1] / score_sums[0]) if expected_counts[0] else None,
            agreement=compute_agreement(expected_results, actual_results),
        )

    def _collect_results(self, outputs: OutputStream, results: list[Result]) -> Iterator[Sequence[Float32Array]]:
        """Yield `outputs` unchanged, and append each image's post-processed result to `results`."""
        for image_outputs in outputs:
            results.append(self._postprocessor([output[0] for output in image_outputs], self._transform, self._options))
            yield image_outputs


class LabelledReference:
    """FP32's accuracy and recall on a labelled dataset. All results must be predicted with `SCORING_OPTIONS`."""

    def __init__(self, dataset: Dataset, results: Iterable[Result], confidence: float) -> None:
        self.dataset, self._confidence, self._evaluator = dataset, confidence, TASK_EVALUATORS[dataset.task]
        self._accuracy_distribution, self._recall_distribution = self._bootstrap_metrics(results)
        self.accuracy = float(self._accuracy_distribution[0])

    def compare(self, results: Iterable[Result]) -> tuple[ConfidenceInterval, ConfidenceInterval | None]:
        """Return the accuracy drop in points, and the ratio of the recall to FP32's, or None if FP32's is 0."""
        image_count = len(self.dataset.images)
        accuracy_distribution, recall_distribution = self._bootstrap_metrics(results)
        drop = ConfidenceInterval.from_bootstrap(self._accuracy_distribution - accuracy_distribution, image_count)
        drop = drop.ensure_margin(100 * self._evaluator.min_margin_images / image_count)
        return drop, _compute_ratio_interval(recall_distribution, self._recall_distribution, image_count)

    def _bootstrap_metrics(self, results: Iterable[Result]) -> tuple[Float64Array, Float64Array]:
        scores, image_count = self._evaluator.score_results(results, self.dataset), len(self.dataset.images)
        compute_recall = partial(scores.compute_recall, confidence=self._confidence)
        return run_bootstrap(scores.compute_accuracy, image_count), run_bootstrap(compute_recall, image_count)


def _compute_ratio_interval(
    actual: Float64Array, expected: Float64Array, image_count: int
) -> ConfidenceInterval | None:
    """Divide two paired results of `run_bootstrap`. Returns None if the point estimate in `expected` is 0."""
    ratios = np.divide(actual, expected, out=np.ones_like(actual), where=expected > 0)
    return ConfidenceInterval.from_bootstrap(ratios, image_count) if expected[0] else None

"""Benchmarking a single-label classifier."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from trtship.benchmarks.tasks.base import (
    MAX_DISPLAYED_PREDICTIONS,
    AccuracyPlotKind,
    PredictionDiff,
    ScoredBenchmarkTask,
    select_predictions,
)
from trtship.bundle import ModelSpec
from trtship.errors import NonFiniteError
from trtship.evaluation.agreement import match_scores
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.results import Classes, PredictOptions


class ClassificationBenchmarkTask(ScoredBenchmarkTask[Classes]):
    accuracy_plot = AccuracyPlotKind.CONFUSION_MATRIX
    disagreement_caption = f"Each model's top {MAX_DISPLAYED_PREDICTIONS} classes are listed."

    def postprocess_outputs(
        self, outputs: Sequence[Tensor], spec: ModelSpec, transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Classes]:
        return [self._select_classes(scores, spec, options) for scores in outputs[0]]

    def compare_predictions(self, expected: Classes, actual: Classes) -> PredictionDiff:
        score_changes = np.ptp(match_scores(expected, actual), axis=1)
        top_indices = np.arange(min(len(score_changes), MAX_DISPLAYED_PREDICTIONS))
        return PredictionDiff(
            float(score_changes.max(initial=0)),
            select_predictions(expected, top_indices),
            select_predictions(actual, top_indices),
        )

    def _select_classes(self, scores: Tensor, spec: ModelSpec, options: PredictOptions) -> Classes:
        if not scores.isfinite().all():
            raise NonFiniteError
        probabilities = scores if spec.probabilities else self._compute_probabilities(scores)
        top = probabilities.topk(min(self._count_reported_classes(probabilities, options), len(probabilities)))
        return Classes(top.values.cpu().numpy(), top.indices.cpu().numpy(), spec.labels)

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(0)

    def _count_reported_classes(self, probabilities: Tensor, options: PredictOptions) -> int:
        return options.top_k

"""Benchmarking a multi-label classifier."""

from torch import Tensor

from trtship.benchmarks.tasks.base import AccuracyPlotKind
from trtship.benchmarks.tasks.classification import ClassificationBenchmarkTask
from trtship.runtime.results import PredictOptions


class MultiLabelBenchmarkTask(ClassificationBenchmarkTask):
    accuracy_plot = AccuracyPlotKind.PRECISION_RECALL

    def _compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def _count_reported_classes(self, probabilities: Tensor, options: PredictOptions) -> int:
        """Report every class above `options.confidence`, and at least `options.top_k` classes."""
        return max(options.top_k, int((probabilities > options.confidence).sum()))

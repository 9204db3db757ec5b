"""The interface between a benchmark and a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar

import numpy as np
from PIL import Image
from torch import Tensor

from trtship.bundle import ModelSpec
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.results import PredictOptions, Result, ScoredResult
from trtship.types import IndexArray

MAX_DISPLAYED_PREDICTIONS = 3  # for each image and model in the HTML report


class AccuracyPlotKind(Enum):
    CONFUSION_MATRIX = auto()
    PRECISION_RECALL = auto()


@dataclass(frozen=True)
class PredictionDiff:
    """The difference between two models' results for one image. Each result holds only the predictions to display."""

    max_score_change: float
    expected: ScoredResult
    actual: ScoredResult


class BenchmarkTask[TaskResult: Result](ABC):
    """Eager PyTorch post-processing for one task, and that task's sections of the HTML report."""

    accuracy_plot: ClassVar[AccuracyPlotKind | None] = None  # None if the task has no labelled datasets
    accuracy_caption: ClassVar[str] = ""  # appended to the caption of that plot
    disagreement_caption: ClassVar[str] = ""  # states which predictions `compare_predictions` selects
    thumbnail_height_rem: ClassVar[int] = 12

    @abstractmethod
    def postprocess_outputs(
        self, outputs: Sequence[Tensor], spec: ModelSpec, transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[TaskResult]:
        """Convert a batch of module outputs to one result for each image, using only PyTorch and torchvision."""

    def annotate_thumbnail(self, thumbnail: Image.Image, result: TaskResult, scale: float) -> Image.Image:
        """Draw `result` on `thumbnail`, which is the original image resized by the factor `scale`."""
        return thumbnail


class ScoredBenchmarkTask[TaskResult: Result](BenchmarkTask[TaskResult]):
    """A task whose results have scores, so that the HTML report can show where two models disagree."""

    @abstractmethod
    def compare_predictions(self, expected: TaskResult, actual: TaskResult) -> PredictionDiff:
        """Compare two results for the same image, both predicted with `COMPARISON_OPTIONS`."""


def select_predictions[Scored: ScoredResult](result: Scored, indices: IndexArray) -> Scored:
    """Return a copy of `result` with only the predictions at `indices`. Negative indices are ignored."""
    indices = indices[indices >= 0]
    arrays = {name: value[indices] for name, value in vars(result).items() if isinstance(value, np.ndarray)}
    return replace(result, **arrays)  # type: ignore[arg-type]

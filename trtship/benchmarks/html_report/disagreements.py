"""Finding the images on which two models' predictions differ most."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtship.benchmarks.tasks.base import PredictionDiff, ScoredBenchmarkTask
from trtship.evaluation.agreement import COMPARISON_OPTIONS
from trtship.evaluation.inference import StreamingModel, predict_all

_MAX_COMPARED_IMAGES = 500
_MAX_DISAGREEMENTS = 6


@dataclass(frozen=True)
class Disagreement:
    path: Path
    diff: PredictionDiff


def find_disagreements(
    task: ScoredBenchmarkTask[Any], reference: StreamingModel, candidate: StreamingModel, paths: Sequence[Path]
) -> tuple[list[Disagreement], int]:
    """Return the disagreements with the largest score changes, largest first, and the number of images compared."""
    paths = paths[:: math.ceil(len(paths) / _MAX_COMPARED_IMAGES)]
    expected, actual = (
        list(predict_all(model, paths, COMPARISON_OPTIONS, "Comparing predictions")) for model in (reference, candidate)
    )
    diffs = map(task.compare_predictions, expected, actual)
    disagreements = [Disagreement(path, diff) for path, diff in zip(paths, diffs, strict=True) if diff.max_score_change]
    largest = heapq.nlargest(
        _MAX_DISAGREEMENTS, disagreements, key=lambda disagreement: disagreement.diff.max_score_change
    )
    return largest, len(paths)

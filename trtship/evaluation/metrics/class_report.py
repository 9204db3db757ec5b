"""Per-class precision, recall and AP, and the confidence thresholds that reach a target precision or recall."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from trtship.evaluation.metrics.average_precision import MIN_CONFIDENCE, RECALL_THRESHOLDS, ClassRanking
from trtship.evaluation.metrics.bootstrap import create_unit_weights
from trtship.types import IndexArray

ClassPair = tuple[int | None, int | None]  # the ground truth and predicted class ids. None is the background.
ConfusionCounts = Counter[ClassPair]


@dataclass(frozen=True)
class ThresholdTargets:
    """The confidence threshold of a report, and the precision and recall to find thresholds for, all from 0 to 1."""

    confidence: float
    precision: float | None = None
    recall: float | None = None


@dataclass(frozen=True)
class OperatingPoint:
    """A confidence threshold for one class, with the precision and recall of the predictions above it.

    Attributes:
        confidence: The threshold, from 0 to 1.
        precision: The precision at the threshold, from 0 to 100.
        recall: The recall at the threshold, from 0 to 100.
    """

    confidence: float
    precision: float
    recall: float


@dataclass(frozen=True)
class ClassReport:
    """The metrics of one class, from 0 to 100. A detector's are at IoU 0.5, except for `ap50_95`.

    Attributes:
        label: The class name.
        class_id: The index of the class in the model's labels.
        objects: The number of ground truth instances: boxes for a detector, and images for a classifier.
        precision: The precision at `Evaluation.confidence`, or None if the class was never predicted.
        recall: The recall at `Evaluation.confidence`.
        ap50: The average precision. For a classifier, it is that of ranking the images by this class's score.
        ap50_95: The mean of the average precision over IoU thresholds from 0.5 to 0.95. None for a classifier.
        curve: The interpolated precision at each of the 101 recall values from 0 to 100.
        for_precision: The operating point with the highest recall among those that reach `min_precision`. None if
            `min_precision` was not passed, or if no threshold reaches it.
        for_recall: The operating point with the highest threshold among those that reach `min_recall`. None if
            `min_recall` was not passed, or if no threshold reaches it.
    """

    label: str
    class_id: int
    objects: int
    precision: float | None
    recall: float
    ap50: float
    ap50_95: float | None
    curve: list[float]
    for_precision: OperatingPoint | None
    for_recall: OperatingPoint | None


@dataclass(frozen=True)
class TaskReport:
    """The task-specific part of an `Evaluation`."""

    confidence: float | None  # the threshold that was applied, if any
    metrics: dict[str, float]
    classes: list[ClassReport]
    confusion: ConfusionCounts


def create_class_report(
    label: str,
    class_id: int,
    ranking: ClassRanking,
    targets: ThresholdTargets,
    true_positive_count: int,
    prediction_count: int,
) -> ClassReport:
    """Compute one class's metrics. Its precision and recall come from the two counts, and the rest from `ranking`."""
    confidence, precision, recall = ranking.compute_precision_recall_curve()

    def select_operating_point(candidate_indices: IndexArray) -> OperatingPoint | None:
        if not len(candidate_indices):
            return None
        index = candidate_indices[0]
        is_last = index + 1 == len(confidence)
        next_score = np.minimum(MIN_CONFIDENCE, confidence[index] / 2) if is_last else confidence[index + 1]
        # The midpoint, so that a small change in either score does not move it across the threshold.
        threshold = (float(confidence[index]) + float(next_score)) / 2
        return OperatingPoint(threshold, 100 * float(precision[index]), 100 * float(recall[index]))

    precise_indices = np.flatnonzero(precision >= (targets.precision or np.inf))
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    ap_by_iou = 100 * ranking.compute_average_precision(create_unit_weights(ranking.image_count))[0]
    return ClassReport(
        label=label,
        class_id=class_id,
        objects=ranking.ground_truth_count,
        precision=100 * true_positive_count / prediction_count if prediction_count else None,
        recall=100 * true_positive_count / ranking.ground_truth_count,
        ap50=float(ap_by_iou[0]),
        ap50_95=float(ap_by_iou.mean()) if len(ap_by_iou) > 1 else None,
        curve=(100 * envelope[np.searchsorted(recall, RECALL_THRESHOLDS)]).round(2).tolist(),
        for_precision=select_operating_point(precise_indices[np.argsort(-recall[precise_indices], kind="stable")]),
        for_recall=select_operating_point(np.flatnonzero(recall >= (targets.recall or np.inf))),
    )

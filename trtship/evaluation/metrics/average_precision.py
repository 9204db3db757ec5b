"""Average precision (AP) as COCO defines it, extended with image weights so that it can be bootstrapped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trtship.evaluation.datasets import GroundTruth
from trtship.runtime.postprocess.nms import box_iou
from trtship.runtime.results import Detections
from trtship.types import BoolArray, Float32Array, Float64Array, IndexArray

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
MIN_CONFIDENCE = 0.001  # of the detections that are scored
_MAX_DETECTIONS = 100  # per class and image, as COCO's maxDets


@dataclass(frozen=True, eq=False)
class ClassRanking:
    """The predictions of one class over a dataset, in descending order of confidence."""

    confidence: Float32Array
    image_indices: IndexArray
    true_positive: BoolArray  # (IoU thresholds, predictions). A classifier has one row.
    ignored: BoolArray  # (IoU thresholds, predictions): neither a true positive nor a false positive
    ground_truth_image_indices: IndexArray  # the image of each ground truth instance
    image_count: int

    @property
    def ground_truth_count(self) -> int:
        return len(self.ground_truth_image_indices)

    def compute_average_precision(self, weights: Float32Array) -> Float64Array:
        """Return the 101-point interpolated AP with the shape (resamples, IoU thresholds).

        `weights` has the shape (resamples, images). The AP is NaN for a resample without ground truth of this class.
        """
        ground_truth_counts = weights[:, self.ground_truth_image_indices].sum(axis=1, dtype=np.float64)[:, None]
        # Precision has its local maxima at true positives. The predictions that are false positives at every IoU
        # threshold, which are the majority, therefore enter only one cumulative sum.
        matched = np.flatnonzero((self.true_positive | self.ignored).any(axis=0))
        prediction_counts = weights[:, self.image_indices].cumsum(axis=1)[:, matched]
        matched_weights, columns = weights[:, self.image_indices[matched]].astype(np.float64), []
        for true_positive, ignored in zip(self.true_positive[:, matched], self.ignored[:, matched], strict=True):
            true_positive_counts = matched_weights[:, true_positive].cumsum(axis=1)
            scored_counts = prediction_counts - (matched_weights * ignored).cumsum(axis=1)
            precision = true_positive_counts / np.maximum(scored_counts[:, true_positive], 1)
            envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            recall = true_positive_counts / np.maximum(ground_truth_counts, 1)
            threshold_counts = np.diff(np.searchsorted(RECALL_THRESHOLDS, recall, side="right"), axis=1, prepend=0)
            columns.append((envelope * threshold_counts).sum(axis=1) / len(RECALL_THRESHOLDS))
        return np.where(ground_truth_counts > 0, np.column_stack(columns), np.nan)

    def compute_precision_recall_curve(self) -> tuple[Float32Array, Float64Array, Float64Array]:
        """Return each distinct confidence, and the precision and recall of the predictions at or above it (IoU 0.5)."""
        scored = ~self.ignored[0]
        confidence, true_positive_counts = self.confidence[scored], self.true_positive[0, scored].cumsum()
        last_indices = np.flatnonzero(np.diff(confidence, append=-1))
        counts = true_positive_counts[last_indices]
        return confidence[last_indices], counts / (last_indices + 1), counts / max(self.ground_truth_count, 1)

    def count_predictions(self, confidence: float) -> tuple[int, int]:
        """Return the number of true positives (IoU 0.5) and of all scored predictions above `confidence`."""
        selected = (self.confidence > confidence) & ~self.ignored[0]
        return int(self.true_positive[0, selected].sum()), int(selected.sum())


def compute_mean_ap(rankings: Collection[ClassRanking], weights: Float32Array) -> Float64Array:
    """Return the mAP from 0 to 100 for each row of `weights`, over the classes that have ground truth in that row."""
    class_ap = np.array([ranking.compute_average_precision(weights).mean(axis=1) for ranking in rankings])
    return np.asarray(100 * np.nansum(class_ap, axis=0) / np.maximum(np.isfinite(class_ap).sum(axis=0), 1))


def compute_micro_recall(rankings: Collection[ClassRanking], weights: Float32Array, confidence: float) -> Float64Array:
    """Return the recall at `confidence` and IoU 0.5, pooled over the classes, for each row of `weights`."""
    true_positive_images = np.concatenate(
        [ranking.image_indices[ranking.true_positive[0] & (ranking.confidence > confidence)] for ranking in rankings]
    )
    ground_truth_images = np.concatenate([ranking.ground_truth_image_indices for ranking in rankings])
    recall = weights[:, true_positive_images].sum(axis=1) / np.maximum(weights[:, ground_truth_images].sum(axis=1), 1)
    return np.asarray(recall, np.float64)


def rank_detections(results: Sequence[Detections], ground_truths: Sequence[GroundTruth]) -> dict[int, ClassRanking]:
    """Match and rank the detections of each class that has ground truth. The keys are class ids."""
    matches = [_match_detections(*pair) for pair in zip(results, ground_truths, strict=True)]
    true_positive, ignored = (np.concatenate(masks, axis=1) for masks in zip(*matches, strict=True))
    confidence = np.concatenate([result.confidence for result in results])
    image_indices, predicted_ids = _flatten_class_ids([result.class_id for result in results])
    truth_image_indices, true_ids = _flatten_class_ids([truth.class_id[~truth.ignored] for truth in ground_truths])
    rankings = {}
    for class_id in np.unique(true_ids).tolist():
        indices = np.flatnonzero(predicted_ids == class_id)
        rank_in_image = np.arange(len(indices)) - np.searchsorted(image_indices[indices], image_indices[indices])
        indices = indices[rank_in_image < _MAX_DETECTIONS]
        indices = indices[np.argsort(-confidence[indices], kind="stable")]
        rankings[class_id] = ClassRanking(
            confidence[indices],
            image_indices[indices],
            true_positive[:, indices],
            ignored[:, indices],
            truth_image_indices[true_ids == class_id],
            len(ground_truths),
        )
    return rankings


def rank_class_scores(probabilities: Float32Array, ground_truths: Sequence[GroundTruth]) -> dict[int, ClassRanking]:
    """Rank the images by their (images, classes) `probabilities`, for each class id that has ground truth."""
    truth_image_indices, true_ids = _flatten_class_ids([truth.class_id for truth in ground_truths])
    rankings = {}
    for class_id in np.unique(true_ids).tolist():
        order = np.argsort(-probabilities[:, class_id], kind="stable")
        true_positive = np.isin(order, truth_image_indices[true_ids == class_id])[None]
        ignored = np.zeros_like(true_positive)
        rankings[class_id] = ClassRanking(
            probabilities[order, class_id], order, true_positive, ignored, order[true_positive[0]], len(ground_truths)
        )
    return rankings


def compute_iou_matrix(result: Detections, ground_truth: GroundTruth) -> Float64Array:
    """Return the (detections, ground truth) IoUs. For a crowd, COCO uses the intersection over the detection's area."""
    predicted_boxes, true_boxes = result.xyxy.T.astype(np.float64)[:, :, None], ground_truth.xyxy.T[:, None, :]
    top_left = np.maximum(predicted_boxes[:2], true_boxes[:2])
    bottom_right = np.minimum(predicted_boxes[2:], true_boxes[2:])
    crowd_ious = box_iou(predicted_boxes, np.concatenate([top_left, np.maximum(top_left, bottom_right)]))
    return np.nan_to_num(np.where(ground_truth.crowd, crowd_ious, box_iou(predicted_boxes, true_boxes)))


def _flatten_class_ids(class_ids_by_image: list[IndexArray]) -> tuple[IndexArray, IndexArray]:
    """Return the image index and the class id of every item."""
    image_indices = np.repeat(np.arange(len(class_ids_by_image)), list(map(len, class_ids_by_image)))
    return image_indices, np.concatenate(class_ids_by_image)


def _match_detections(result: Detections, ground_truth: GroundTruth) -> tuple[BoolArray, BoolArray]:
    """Return the (IoU thresholds, detections) masks of the true positives and of the ignored detections.

    In descending order of confidence, each detection matches the unmatched ground truth box of its class with the
    highest IoU. It matches an ignored box only if no other reaches the threshold. A crowd can match repeatedly.
    """
    ious = compute_iou_matrix(result, ground_truth) * (result.class_id[:, None] == ground_truth.class_id)
    true_positive, ignored = np.zeros((2, len(IOU_THRESHOLDS), len(result)), bool)
    unmatched = np.ones((len(IOU_THRESHOLDS), len(ground_truth.class_id)), bool)
    threshold_indices = np.arange(len(IOU_THRESHOLDS))
    for index in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(axis=1)):
        priority = (unmatched & (ious[index] >= IOU_THRESHOLDS[:, None])) * (ious[index] + ~ground_truth.ignored)
        truth_indices = priority.argmax(axis=1)
        is_matched = priority[threshold_indices, truth_indices] > 0
        true_positive[:, index] = is_matched & ~ground_truth.ignored[truth_indices]
        ignored[:, index] = is_matched & ground_truth.ignored[truth_indices]
        matched_indices = truth_indices[is_matched]
        unmatched[threshold_indices[is_matched], matched_indices] = ground_truth.crowd[matched_indices]
    return true_positive, ignored

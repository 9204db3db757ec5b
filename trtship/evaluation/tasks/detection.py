"""Evaluation of object detectors, by COCO's mAP over IoU thresholds from 0.5 to 0.95."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np

from trtship.bundle import ModelSpec
from trtship.errors import DatasetError
from trtship.evaluation.datasets import Dataset, GroundTruth, Split, read_box_dataset
from trtship.evaluation.metrics.average_precision import (
    IOU_THRESHOLDS,
    compute_iou_matrix,
    compute_mean_ap,
    compute_micro_recall,
    rank_detections,
)
from trtship.evaluation.metrics.bootstrap import Statistic, create_unit_weights, pad_weights
from trtship.evaluation.metrics.class_report import (
    ClassPair,
    ConfusionCounts,
    TaskReport,
    ThresholdTargets,
    create_class_report,
)
from trtship.evaluation.tasks.interface import DatasetScores, Estimator, ResultMatcher, TaskEvaluator
from trtship.runtime.postprocess.detection import can_select_rows, decode_rows
from trtship.runtime.postprocess.heads import get_head_layout
from trtship.runtime.postprocess.nms import box_iou
from trtship.runtime.postprocess.row_matching import assign_rows, compute_squared_distances
from trtship.runtime.results import Detections, PredictOptions, Result
from trtship.types import Float32Array, Float64Array, IndexArray

_DEFAULT_CONFIDENCE = PredictOptions().confidence
_MATCH_IOU_THRESHOLD = 0.5  # between two models' boxes

# The estimator decodes the candidates above the first score, and weights those above the second.
_MIN_DECODED_SCORE, _MIN_WEIGHTED_SCORE = 0.01, 0.05
# The relative mAP drop per unit of squared box error and squared score error, fitted on YOLOv5n and COCO.
_BOX_ERROR_WEIGHT, _SCORE_ERROR_WEIGHT = 7.5, 0.35


class DetectionScores(DatasetScores):
    def __init__(self, results: Iterable[Result], dataset: Dataset) -> None:
        self._results, self._ground_truths = cast(list[Detections], list(results)), dataset.ground_truths
        self._rankings = rank_detections(self._results, self._ground_truths)

    def compute_accuracy(self, weights: Float32Array) -> Float64Array:
        return compute_mean_ap(self._rankings.values(), weights)

    def compute_recall(self, weights: Float32Array, confidence: float) -> Float64Array:
        return compute_micro_recall(self._rankings.values(), weights, confidence)

    def compute_secondary_metrics(self) -> dict[str, float]:
        weights = create_unit_weights(len(self._results))
        ap50 = [ranking.compute_average_precision(weights)[0, 0] for ranking in self._rankings.values()]
        return {"mAP50": 100 * float(np.mean(ap50 or 0))}

    def create_report(self, labels: Sequence[str], targets: ThresholdTargets) -> TaskReport:
        classes = []
        for class_id, ranking in self._rankings.items():
            counts = ranking.count_predictions(targets.confidence)
            classes.append(create_class_report(labels[class_id], class_id, ranking, targets, *counts))
        confusion: ConfusionCounts = Counter()
        for result, ground_truth in zip(self._results, self._ground_truths, strict=True):
            confusion.update(_list_confusion_pairs(result, ground_truth, targets.confidence))
        metrics = {
            DetectionEvaluator.metric_name: float(self.compute_accuracy(create_unit_weights(len(self._results)))[0]),
            "mAP50": float(np.mean([class_report.ap50 for class_report in classes])),
        }
        return TaskReport(targets.confidence, metrics, classes, confusion)


def _list_confusion_pairs(result: Detections, ground_truth: GroundTruth, confidence: float) -> list[ClassPair]:
    """Match the detections above `confidence` greedily at IoU 0.5: first within a class, and then across classes."""
    selected = np.flatnonzero(result.confidence > confidence)
    ious, predicted_ids = compute_iou_matrix(result, ground_truth)[selected], result.class_id[selected]
    true_ids, ignored = ground_truth.class_id, ground_truth.ignored
    same_class = predicted_ids[:, None] == true_ids
    unmatched_truths, unmatched_predictions = np.ones(len(true_ids), bool), np.ones(len(predicted_ids), bool)
    matches: list[ClassPair] = []
    for eligible in (same_class & ~ignored, same_class & ignored, ~same_class & ~ignored):
        for prediction_index in np.flatnonzero(unmatched_predictions):
            eligible_ious = ious[prediction_index] * (eligible[prediction_index] & unmatched_truths)
            if eligible_ious.max(initial=0) >= IOU_THRESHOLDS[0]:
                truth_index = eligible_ious.argmax()
                unmatched_truths[truth_index] = ground_truth.crowd[truth_index]  # a crowd can match repeatedly
                unmatched_predictions[prediction_index] = False
                if not ignored[truth_index]:
                    matches.append((int(true_ids[truth_index]), int(predicted_ids[prediction_index])))
    false_positives = [(None, class_id) for class_id in predicted_ids[unmatched_predictions].tolist()]
    false_negatives = [(class_id, None) for class_id in true_ids[unmatched_truths & ~ignored].tolist()]
    return [*matches, *false_positives, *false_negatives]


def match_boxes(expected: Detections, actual: Detections) -> IndexArray:
    """Return (pairs, 2) indices into `expected` and `actual`. A box without a match is paired with -1."""
    ious = np.nan_to_num(box_iou(expected.xyxy.T[:, :, None], actual.xyxy.T[:, None, :]))
    # A tiny box, or one clipped to zero area at the image border, has a low IoU even with a nearly identical box.
    within_one_pixel = (np.abs(expected.xyxy[:, None] - actual.xyxy) <= 1).all(axis=2)
    eligible = (expected.class_id[:, None] == actual.class_id) & ((ious > _MATCH_IOU_THRESHOLD) | within_one_pixel)
    unmatched, pairs = np.ones(len(actual), bool), []
    for index, candidates in enumerate(eligible):
        match = np.flatnonzero(candidates & unmatched)[:1]
        unmatched[match] = False
        pairs.append((index, match.max(initial=-1)))
    return np.array(pairs + [(-1, index) for index in np.flatnonzero(unmatched)], np.intp).reshape(-1, 2)


class BoxMatcher(ResultMatcher):
    def supports_result(self, result: Result) -> bool:
        return isinstance(result, Detections)

    def match_scores(self, expected: Result, actual: Result) -> Float64Array:
        assert isinstance(expected, Detections) and isinstance(actual, Detections)
        expected_indices, actual_indices = match_boxes(expected, actual).T
        # Index -1 selects the appended 0.
        columns = np.append(expected.confidence, 0)[expected_indices], np.append(actual.confidence, 0)[actual_indices]
        return np.column_stack(columns).astype(np.float64)

    def compute_overlap(self, score_pairs: Float64Array) -> tuple[float, float]:
        """The terms of the weighted Jaccard index, over the boxes above the default confidence in either model."""
        score_pairs = score_pairs[score_pairs.max(axis=1) > _DEFAULT_CONFIDENCE]
        return float(score_pairs.min(axis=1).sum()), float(score_pairs.max(axis=1).sum())


@dataclass(frozen=True, eq=False)
class CandidateSummary:
    """The candidates of one image, before NMS."""

    row_indices: IndexArray  # in the head's output
    boxes: Float32Array
    scores: Float32Array  # (candidates, classes)


class DetectionEstimator(Estimator):
    """Compares the candidates before NMS, since a small error changes which of two similar boxes NMS keeps."""

    def __init__(self, spec: ModelSpec) -> None:
        self._layout = get_head_layout(spec)

    def summarize_outputs(self, outputs: Sequence[Float32Array]) -> CandidateSummary:
        return CandidateSummary(*decode_rows([output[0] for output in outputs], self._layout, _MIN_DECODED_SCORE))

    def compute_error(self, expected: CandidateSummary, actual: CandidateSummary) -> float:
        """The error of the candidates paired by row index, or by content if that is valid and gives less."""
        _, expected_indices, actual_indices = np.intersect1d(
            expected.row_indices, actual.row_indices, assume_unique=True, return_indices=True
        )
        error = self._compute_paired_error(expected, actual, expected_indices, actual_indices)
        if can_select_rows(self._layout):
            return min(error, self._compute_paired_error(expected, actual, *_match_candidates(expected, actual)))
        return error

    @staticmethod
    def _compute_paired_error(
        expected: CandidateSummary, actual: CandidateSummary, expected_indices: IndexArray, actual_indices: IndexArray
    ) -> float:
        """A weighted sum of the boxes' (1 - IoU)^2 and the squared differences of the scores' square roots."""
        expected_scores, actual_scores = expected.scores[expected_indices], actual.scores[actual_indices]
        selected = np.maximum(expected_scores, actual_scores).max(axis=1, initial=0) > _MIN_WEIGHTED_SCORE
        score_error = ((np.sqrt(expected_scores[selected]) - np.sqrt(actual_scores[selected])) ** 2).sum()
        # A candidate that only one model has is compared with a score of 0.
        score_error += _compute_candidate_weights(np.delete(expected.scores, expected_indices, 0)).sum()
        score_error += _compute_candidate_weights(np.delete(actual.scores, actual_indices, 0)).sum()
        ious = np.nan_to_num(box_iou(expected.boxes[expected_indices].T, actual.boxes[actual_indices].T), nan=1)
        box_error = (_compute_candidate_weights(expected_scores) * (1 - ious) ** 2).sum()
        return float(_BOX_ERROR_WEIGHT * box_error + _SCORE_ERROR_WEIGHT * score_error)

    def score_informativeness(self, expected: CandidateSummary) -> float:
        return float(_compute_candidate_weights(expected.scores).sum())

    def create_drop_statistic(self, expected: Sequence[CandidateSummary], errors: Float64Array) -> Statistic:
        image_scores = [_compute_candidate_weights(summary.scores).astype(np.float64) for summary in expected]
        score_sums, squared_sums = np.array([(scores.sum(), scores @ scores) for scores in image_scores]).T

        def compute_drop(weights: Float32Array) -> Float64Array:
            reference_weights = pad_weights(weights, len(expected))
            total_score = np.maximum(reference_weights @ score_sums, _MIN_WEIGHTED_SCORE)
            # Precision and recall both rise with the score-weighted mean score, so its square is a proxy for the mAP.
            map_proxy = (reference_weights @ squared_sums / total_score) ** 2
            relative_drop = weights @ errors / np.maximum(weights @ score_sums[: len(errors)], _MIN_WEIGHTED_SCORE)
            return np.asarray(100 * map_proxy * np.minimum(relative_drop, 1))

        return compute_drop


def _match_candidates(expected: CandidateSummary, actual: CandidateSummary) -> tuple[IndexArray, IndexArray]:
    """Return the indices of the pairs of overlapping candidates with the most similar boxes and scores."""
    ious = np.nan_to_num(box_iou(expected.boxes.T[:, :, None], actual.boxes.T[:, None]))
    expected_roots, actual_roots = np.sqrt(expected.scores), np.sqrt(actual.scores)
    costs = _BOX_ERROR_WEIGHT * _compute_candidate_weights(expected.scores)[:, None] * (1 - ious) ** 2
    costs += _SCORE_ERROR_WEIGHT * compute_squared_distances(expected_roots, actual_roots)
    return assign_rows(np.where(ious > _MATCH_IOU_THRESHOLD, costs, np.inf))


def _compute_candidate_weights(scores: Float32Array) -> Float32Array:
    """Return each candidate's highest class score, or 0 if that does not exceed `_MIN_WEIGHTED_SCORE`."""
    max_scores: Float32Array = scores.max(axis=1, initial=0)
    return max_scores * (max_scores > _MIN_WEIGHTED_SCORE)


class DetectionEvaluator(TaskEvaluator):
    metric_name = "mAP50-95"
    default_max_drop = 0.3
    default_confidence = _DEFAULT_CONFIDENCE
    matcher = BoxMatcher()

    def read_dataset(self, path: Path, split: Split) -> Dataset:
        if dataset := read_box_dataset(path, split):
            return dataset
        raise DatasetError(
            f"{path} contains no detection annotations.",
            remedy="Pass a COCO JSON file, a data.yaml, or a directory with Pascal VOC XML or YOLO text files.",
        )

    def score_results(self, results: Iterable[Result], dataset: Dataset) -> DatasetScores:
        return DetectionScores(results, dataset)

    def create_estimator(self, spec: ModelSpec) -> Estimator:
        return DetectionEstimator(spec)

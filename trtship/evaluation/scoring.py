"""The accuracy of a model's predictions on a labelled dataset, for any task."""

from collections.abc import Iterable

from trtship.evaluation.datasets import Dataset
from trtship.evaluation.metrics.average_precision import MIN_CONFIDENCE
from trtship.evaluation.metrics.bootstrap import create_unit_weights
from trtship.evaluation.tasks import TASK_EVALUATORS, get_metric_name
from trtship.evaluation.tasks.interface import DatasetScores
from trtship.runtime.results import ALL_CLASSES, PredictOptions, Result

# Every class for a classifier. For a detector, the NMS settings with which COCO results are commonly published.
SCORING_OPTIONS = PredictOptions(confidence=MIN_CONFIDENCE, iou=0.6, multi_label=True, top_k=ALL_CLASSES)


def score_results(results: Iterable[Result], dataset: Dataset) -> DatasetScores:
    """Match `results`, one per image and predicted with `SCORING_OPTIONS`, with the ground truth of `dataset`."""
    return TASK_EVALUATORS[dataset.task].score_results(results, dataset)


def compute_accuracy(results: Iterable[Result], dataset: Dataset) -> float:
    """Return the task's metric, from 0 to 100."""
    return float(score_results(results, dataset).compute_accuracy(create_unit_weights(len(dataset.images)))[0])


def compute_summary_metrics(results: Iterable[Result], dataset: Dataset) -> dict[str, float]:
    """Return the task's secondary metrics, such as mAP50, followed by its main metric. All are from 0 to 100."""
    scores = score_results(results, dataset)
    accuracy = float(scores.compute_accuracy(create_unit_weights(len(dataset.images)))[0])
    return {**scores.compute_secondary_metrics(), get_metric_name(dataset.task): accuracy}

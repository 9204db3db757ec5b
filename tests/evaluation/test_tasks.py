"""The registry of task evaluators."""

import pytest

import trtship
from tests.synthetic_images import write_images
from trtship.bundle import Task
from trtship.evaluation.datasets import Dataset, GroundTruth
from trtship.evaluation.metrics.class_report import TaskReport
from trtship.evaluation.tasks import TASK_EVALUATORS, get_default_max_drop, get_metric_name
from trtship.evaluation.tasks.classification import ClassificationScores
from trtship.evaluation.tasks.interface import TaskEvaluator


@pytest.mark.parametrize("task", Task)
def test_every_task_has_complete_evaluator(task):
    evaluator = TASK_EVALUATORS[task]
    assert evaluator.metric_name and evaluator.default_max_drop > 0 and 0 < evaluator.default_confidence < 1
    assert all(hasattr(evaluator, attribute) for attribute in TaskEvaluator.__annotations__)
    for method_name in ("read_dataset", "score_results", "create_estimator"):
        assert getattr(type(evaluator), method_name) is not getattr(TaskEvaluator, method_name)


class ThresholdEchoScores(ClassificationScores):
    def create_report(self, labels, targets):
        report = super().create_report(labels, targets)
        return TaskReport(targets.confidence, {"custom": 42.0}, report.classes, report.confusion)


class FlatDirectoryEvaluator(TaskEvaluator):
    """Reads a directory of images, which all have class 0."""

    metric_name, default_max_drop, default_confidence, matcher = "custom", 7.0, 0.125, None

    def read_dataset(self, path, split):
        images = sorted(path.iterdir())
        return Dataset(Task.CLASSIFY, images, [GroundTruth.from_class_ids([0])] * len(images), None)

    def score_results(self, results, dataset):
        return ThresholdEchoScores(results, dataset)


def test_evaluate_dispatches_to_registered_evaluator(classifier_bundle, tmp_path, monkeypatch):
    monkeypatch.setitem(TASK_EVALUATORS, Task.CLASSIFY, FlatDirectoryEvaluator())
    evaluation = trtship.evaluate(classifier_bundle, write_images(tmp_path, 3), device="cpu")
    assert (evaluation.images, evaluation.confidence, evaluation.metrics["custom"]) == (3, 0.125, 42)
    assert (get_metric_name(Task.CLASSIFY), get_default_max_drop(Task.CLASSIFY)) == ("custom", 7)

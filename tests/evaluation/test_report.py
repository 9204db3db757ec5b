import json
from dataclasses import astuple

import numpy as np
import pytest

from tests.evaluation.factories import LABELS, create_classes, create_dataset, create_detections, create_square
from tests.synthetic_images import write_model_labelled_dataset
from trtship.bundle import Task
from trtship.evaluation.datasets import Box
from trtship.evaluation.metrics.class_report import ThresholdTargets
from trtship.evaluation.report import create_evaluation
from trtship.evaluation.scoring import score_results


def evaluate_results(task, boxes_by_image, results, targets, labels=LABELS):
    dataset = create_dataset(task, boxes_by_image)
    return create_evaluation("", score_results(results, dataset), dataset, labels, targets)


def get_confusion_counts(evaluation):
    return {(cell.truth, cell.predicted): cell.count for cell in evaluation.confusion}


def test_detection_report_has_class_metrics_operating_points_and_confusion_matrix():
    boxes = [Box(class_id, create_square(left)) for class_id, left in ((0, 0), (0, 20), (0, 40), (1, 60))]
    boxes.append(Box(0, create_square(80), difficult=True))
    detections = create_detections(
        (0, 0.95, *create_square(80)),  # ignored: it matches the difficult box
        (0, 0.9, *create_square(0)),
        (0, 0.7, *create_square(60)),  # smoke, misclassified as fire
        (0, 0.5, *create_square(20)),
        (0, 0.3, *create_square(200)),
        (0, 0.1, *create_square(40)),  # a true positive below the threshold
    )
    targets = ThresholdTargets(0.25, precision=0.65, recall=0.9)
    evaluation = evaluate_results(Task.DETECT, [boxes], [detections], targets)
    fire, smoke = evaluation.classes
    assert (fire.objects, fire.precision, fire.recall) == (3, 50, pytest.approx(200 / 3))
    assert (fire.curve[33], fire.curve[34], fire.curve[100]) == (100, 66.67, 60)
    assert [fire.ap50, fire.ap50_95] == pytest.approx([np.mean(fire.curve)] * 2, abs=0.01)
    assert astuple(fire.for_precision) == pytest.approx((0.4, 200 / 3, 200 / 3))
    assert fire.for_recall.confidence < 0.1 and (fire.for_recall.precision, fire.for_recall.recall) == (60, 100)
    assert (smoke.precision, smoke.recall, smoke.ap50) == (None, 0, 0)
    assert smoke.for_precision is None and smoke.for_recall is None
    assert get_confusion_counts(evaluation) == {(0, 0): 2, (1, 0): 1, (None, 0): 1, (0, None): 1}


def test_classification_report_counts_top1_predictions():
    boxes_by_image = [[Box(class_id, create_square(0))] for class_id in (0, 0, 1, 6)]
    leading_probabilities = [[0.7, 0.1], [0.3, 0.5], [0.2, 0.6], [0.5, 0.3]]
    results = [create_classes([*row, 0.07, 0.06, 0.04, 0.02, 0.01]) for row in leading_probabilities]
    targets = ThresholdTargets(0.5, precision=1, recall=1)
    evaluation = evaluate_results(Task.CLASSIFY, boxes_by_image, results, targets, tuple("abcdefg"))
    assert evaluation.metrics == pytest.approx({"top-1": 50, "top-5": 75, "precision": 100 / 3, "recall": 50})
    first_class = evaluation.classes[0]
    assert (first_class.for_precision.confidence, first_class.for_recall.confidence) == pytest.approx((0.6, 0.25))
    assert evaluation.confidence is None and first_class.ap50_95 is None
    assert get_confusion_counts(evaluation) == {(0, 0): 1, (0, 1): 1, (1, 1): 1, (6, 0): 1}


def test_multi_label_report_thresholds_each_class_independently():
    boxes_by_image = [[Box(class_id, create_square(0)) for class_id in class_ids] for class_ids in ([0, 1], [0], [])]
    results = list(map(create_classes, [[0.9, 0.8, 0], [0.4, 0.1, 0], [0.2, 0.6, 0]]))
    evaluation = evaluate_results(Task.MULTI_LABEL, boxes_by_image, results, ThresholdTargets(0.5))
    assert evaluation.metrics == pytest.approx({"mAP": 100, "precision": 75, "recall": 75})
    assert evaluation.confidence == 0.5 and evaluation.classes[0].ap50_95 is None
    assert get_confusion_counts(evaluation) == {(0, 0): 1, (0, None): 1, (1, 1): 1, (None, 1): 1}


@pytest.mark.parametrize(("fixture_name", "metric"), [("classifier_bundle", "top-1"), ("detector_bundle", "mAP50")])
def test_evaluate_command_prints_json_and_table(cli, request, tmp_path, fixture_name, metric):
    bundle = request.getfixturevalue(fixture_name)
    dataset_path = write_model_labelled_dataset(bundle, tmp_path, 8)
    arguments = ("evaluate", bundle, dataset_path, "--precision", "fp32", "--min-recall", 0.5)
    report = json.loads(cli(*arguments, "--json")[1])
    # Detections in the letterbox padding are clipped to zero area, and count as false positives.
    assert report["images"] == 8 and report["metrics"][metric] > 60 and report["metrics"]["recall"] > 99
    exit_code, stdout, _ = cli(*arguments)
    assert exit_code == 0 and f"{report['classes'][0]['for_recall']['confidence']:.4f}" in stdout

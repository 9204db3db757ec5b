import faster_coco_eval
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.evaluation.factories import LABELS, create_dataset, create_detections
from trtship.bundle import Task
from trtship.evaluation.datasets import Box
from trtship.evaluation.metrics.class_report import ThresholdTargets
from trtship.evaluation.report import create_evaluation
from trtship.evaluation.scoring import compute_accuracy, compute_summary_metrics, score_results

IMAGE_COUNT = 8


def generate_ground_truth_and_detections(seed):
    """The first image has at least one box, at least one detection and no crowd, so that the mAP is defined."""
    rng, boxes_by_image, results = np.random.default_rng(seed), [], []
    for image_index in range(IMAGE_COUNT):
        min_count = int(image_index == 0)
        top_left = rng.uniform(0, 40, (rng.integers(min_count, 6), 2))
        coordinates = np.hstack([top_left, top_left + rng.uniform(15, 40, top_left.shape)])
        boxes = [Box(rng.integers(3), xyxy, crowd=image_index > 0 and rng.random() < 0.15) for xyxy in coordinates]
        detected_boxes = [box for box in boxes for _ in range(rng.integers(min_count, 4))]
        rows = [
            (box.class_id if rng.random() < 0.8 else 0, rng.random(), *box.xyxy + rng.normal(0, 2, 4))
            for box in detected_boxes
        ]
        boxes_by_image.append(boxes)
        results.append(create_detections(*rows))
    return boxes_by_image, results


def create_coco_annotation(image_id, class_id, xyxy):
    x1, y1, x2, y2 = map(float, xyxy)
    return {"image_id": image_id, "category_id": int(class_id), "bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1}


def run_coco_evaluator(boxes_by_image, results):
    """Return mAP50-95 and mAP50, from 0 to 100."""
    annotations = [
        create_coco_annotation(image_id, box.class_id, box.xyxy) | {"iscrowd": int(box.crowd)}
        for image_id, boxes in enumerate(boxes_by_image)
        for box in boxes
    ]
    ground_truth = faster_coco_eval.COCO(
        {
            "images": [{"id": image_id} for image_id in range(len(boxes_by_image))],
            "categories": [{"id": class_id, "name": name} for class_id, name in enumerate(LABELS)],
            "annotations": [annotation | {"id": index + 1} for index, annotation in enumerate(annotations)],
        }
    )
    predictions = [
        create_coco_annotation(image_id, class_id, xyxy) | {"score": float(confidence)}
        for image_id, result in enumerate(results)
        for class_id, xyxy, confidence in zip(result.class_id, result.xyxy, result.confidence, strict=True)
    ]
    evaluator = faster_coco_eval.COCOeval_faster(
        ground_truth, ground_truth.loadRes(predictions), "bbox", print_function=lambda *_: None
    )
    evaluator.run()
    return 100 * evaluator.stats[:2]


@given(st.integers(0, 9999))
def test_map_matches_coco_evaluator(seed):
    boxes_by_image, results = generate_ground_truth_and_detections(seed)
    dataset, expected = create_dataset(Task.DETECT, boxes_by_image), run_coco_evaluator(boxes_by_image, results)
    evaluation = create_evaluation("", score_results(results, dataset), dataset, LABELS, ThresholdTargets(0.25))
    for metrics in (evaluation.metrics, compute_summary_metrics(results, dataset)):
        assert [metrics["mAP50-95"], metrics["mAP50"]] == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 9999), st.lists(st.integers(0, 3), min_size=IMAGE_COUNT - 1, max_size=IMAGE_COUNT - 1))
def test_weighted_map_equals_map_of_repeated_images(seed, repeat_counts):
    boxes_by_image, results = generate_ground_truth_and_detections(seed)
    weights = np.array([[1, *repeat_counts]])
    indices = np.repeat(np.arange(IMAGE_COUNT), weights[0])
    resampled_dataset = create_dataset(Task.DETECT, [boxes_by_image[index] for index in indices])
    expected = compute_accuracy([results[index] for index in indices], resampled_dataset)
    scores = score_results(results, create_dataset(Task.DETECT, boxes_by_image))
    assert scores.compute_accuracy(weights.astype(np.float32)) == pytest.approx([expected])

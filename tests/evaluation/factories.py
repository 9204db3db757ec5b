"""In-memory predictions and datasets for the evaluation tests."""

import numpy as np

from trtship.evaluation.datasets import Dataset, GroundTruth
from trtship.runtime import Classes, Detections

LABELS = ("fire", "smoke", "knife")


def create_detections(*rows):
    """Each row is (class_id, confidence, x1, y1, x2, y2)."""
    table = np.array(sorted(rows, key=lambda row: -row[1]), np.float32).reshape(-1, 6)
    return Detections(table[:, 1], table[:, 0].astype(np.intp), LABELS, table[:, 2:], len(rows))


def create_classes(probabilities):
    """`probabilities` is in class id order."""
    return Classes(np.array(probabilities, np.float32), np.arange(len(probabilities)), ())


def create_square(left):
    """Return the xyxy of a 10 x 10 box."""
    return left, 0, left + 10, 10


def create_dataset(task, boxes_by_image):
    return Dataset(task, [None] * len(boxes_by_image), list(map(GroundTruth.from_boxes, boxes_by_image)), None)

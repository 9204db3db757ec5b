import numpy as np
import pytest

from tests.evaluation.factories import create_classes, create_detections, create_square
from trtship.evaluation.agreement import compute_agreement
from trtship.runtime import Classes
from trtship.runtime.results import Tensors


def create_square_detections(rows):
    """Each row is (left, confidence, class_id)."""
    return create_detections(*((class_id, confidence, *create_square(left)) for left, confidence, class_id in rows))


@pytest.mark.parametrize(
    ("expected_rows", "actual_rows", "expected_agreement"),
    [
        pytest.param([], [], None, id="empty"),
        pytest.param([(0, 0.1, 0)], [], None, id="below-threshold"),
        pytest.param([(0, 0.8, 0)], [(1, 0.8, 0)], 1, id="shifted-box"),
        pytest.param([(0, 0.8, 0)], [(0, 0.4, 0)], 0.5, id="halved-score"),
        pytest.param([(0, 0.8, 0)], [], 0, id="missing-box"),
        pytest.param([(0, 0.8, 0)], [(0, 0.8, 1)], 0, id="different-class"),
        pytest.param([(0, 0.8, 0)], [(7, 0.8, 0)], 0, id="low-iou"),
        pytest.param([(0, 0.8, 0)], [(0, 0.8, 0), (1, 0.8, 0)], 0.5, id="duplicate-box"),
    ],
)
def test_detection_agreement_is_weighted_jaccard_index(expected_rows, actual_rows, expected_agreement):
    agreement = compute_agreement([create_square_detections(expected_rows)], [create_square_detections(actual_rows)])
    assert agreement == pytest.approx(expected_agreement)


def test_classification_agreement_aligns_scores_by_class_id():
    swapped = Classes(np.array([0.6, 0.4], np.float32), np.array([1, 0]), ())
    assert compute_agreement([create_classes([0.6, 0.4])], [swapped]) == pytest.approx(0.8)


def test_compute_agreement_rejects_raw_tensors():
    with pytest.raises(TypeError, match="Tensors have no scores"):
        compute_agreement([Tensors(())], [Tensors(())])

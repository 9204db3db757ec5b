import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st

from trtship.errors import OptionError
from trtship.runtime import nms


def run_torchvision_nms(xyxy, confidence, class_id, iou):
    """Runs `nms` for each class, because `batched_nms` adds a per-class offset that rounds the coordinates."""
    keep_indices = []
    for current_class in np.unique(class_id):
        class_indices = np.flatnonzero(class_id == current_class)
        keep_indices += class_indices[
            torchvision.ops.nms(torch.tensor(xyxy[class_indices]), torch.tensor(confidence[class_indices]), iou).numpy()
        ].tolist()
    return sorted(keep_indices, key=lambda index: (-confidence[index], index))


@pytest.mark.parametrize(
    ("xyxy", "confidence", "class_id", "expected"),
    [
        ([], [], [], []),
        ([[0, 0, 9, 9]], [0.5], [0], [0]),
        ([[0, 0, 9, 9], [0, 0, 9, 8]], [0.5, 0.6], [0, 0], [1]),
        ([[0, 0, 9, 9], [0, 0, 9, 8]], [0.5, 0.6], [0, 1], [1, 0]),
        ([[0, 0, 9, 9], [0, 0, 9, 9]], [0.5, 0.5], [0, 0], [0]),
        ([[5, 5, 5, 5], [5, 5, 5, 5]], [0.5, 0.5], [0, 0], [0, 1]),
        ([[0, 0, 10, 1], [3, 0, 13, 1], [6, 0, 16, 1]], [0.9, 0.8, 0.7], [0, 0, 0], [0, 2]),
    ],
    ids=["empty", "single", "overlap", "two classes", "tie", "zero area", "suppressed box does not suppress"],
)
def test_nms_returns_expected_indices(xyxy, confidence, class_id, expected):
    assert nms(xyxy, confidence, class_id).tolist() == expected


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 1200),
    class_count=st.sampled_from([1, 3, 80]),
    iou=st.sampled_from([0, 0.25, 1 / 3, 0.45, 0.5, 0.6, 1]) | st.floats(0, 1),
    on_grid=st.booleans(),
    max_detections=st.sampled_from([1, 300, 10_000]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_nms_matches_torchvision(seed, count, class_count, iou, on_grid, max_detections, dtype):
    rng = np.random.default_rng(seed)
    corners, sizes, confidence = rng.random((count, 2)) * 12, rng.random((count, 2)) * 8, rng.random(count)
    if on_grid:  # ties, zero-area boxes, and IoUs equal to the threshold
        corners, sizes, confidence = corners.round(), sizes.round(), confidence.round(1)
    xyxy, confidence = np.hstack([corners, corners + sizes]).astype(dtype), confidence.astype(dtype)
    class_id = rng.integers(0, class_count, count)
    assert (
        nms(xyxy, confidence, class_id, iou, max_detections).tolist()
        == run_torchvision_nms(xyxy, confidence, class_id, iou)[:max_detections]
    )


def test_nms_keeps_6000_disjoint_boxes():
    corners = np.indices((60, 100)).reshape(2, -1).T * 10
    assert len(nms(np.hstack([corners, corners + 5]), np.ones(6000), np.zeros(6000), max_detections=10_000)) == 6000


def test_nms_does_not_overflow_on_float16_boxes():
    xyxy = np.array([[100, 100, 500, 500], [101, 101, 501, 501]], np.float16)
    assert nms(xyxy, np.array([0.8, 0.9], np.float16), [79, 79]).tolist() == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 0, 1]], [1], [0]), "shaped"),
        (([[0, 0, 1, np.nan]], [1], [0]), "NaN"),
        (([[0, 0, 1, 1]], [1], [0], 45), "from 0 to 1"),
    ],
)
def test_nms_rejects_invalid_arguments(arguments, message):
    with pytest.raises(OptionError, match=message):
        nms(*arguments)

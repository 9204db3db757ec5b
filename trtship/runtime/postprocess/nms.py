"""Class-aware non-maximum suppression. cuda/nms.cu is the GPU counterpart."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from trtship.errors import OptionError
from trtship.runtime.results import PredictOptions
from trtship.types import IndexArray

_TILE_SIZE = 256


def nms(
    xyxy: ArrayLike,
    confidence: ArrayLike,
    class_id: ArrayLike,
    iou: float = PredictOptions.iou,
    max_detections: int = PredictOptions.max_detections,
) -> IndexArray:
    """Apply class-aware non-maximum suppression. It keeps the same boxes as torchvision.

    Args:
        xyxy: The boxes as x1, y1, x2, y2, shaped (n, 4).
        confidence: The score of each box, shaped (n,).
        class_id: The class of each box, shaped (n,). Boxes of different classes never suppress each other.
        iou: A box is suppressed if its IoU with a kept, higher-scoring box exceeds this value, from 0 to 1.
        max_detections: The maximum number of boxes to keep.

    Returns:
        The indices of the boxes to keep, in descending order of confidence. Ties are ordered by index.

    Raises:
        OptionError: The shapes do not match, a value is NaN or infinite, or `iou` or `max_detections` is out of range.
    """
    boxes, scores, class_ids = np.asarray(xyxy), np.asarray(confidence, np.float64), np.asarray(class_id)
    # A float16 area overflows at 256x256 pixels.
    boxes = boxes.astype(np.promote_types(boxes.dtype, np.float32), copy=False)
    if boxes.size == scores.size == class_ids.size == 0:
        return np.empty(0, np.intp)
    if scores.ndim != 1 or boxes.shape != (len(scores), 4) or class_ids.shape != scores.shape:
        raise OptionError(
            "xyxy, confidence and class_id must be shaped (n, 4), (n,) and (n,), "
            f"got {boxes.shape}, {scores.shape} and {class_ids.shape}."
        )
    if not (np.isfinite(boxes).all() and np.isfinite(scores).all()):
        raise OptionError(
            "xyxy and confidence must be finite, got NaN or infinity.", remedy="Remove those boxes before calling nms."
        )
    if not 0 <= iou <= 1 or max_detections < 0:
        raise OptionError(
            f"iou must be from 0 to 1 and max_detections at least 0, got iou={iou} and max_detections={max_detections}."
        )
    order = np.argsort(-scores, kind="stable")
    return order[suppress_sorted_boxes(boxes[order], class_ids[order], iou, max_detections)]


def round_down_to_float32(threshold: float) -> np.float32:
    """The largest float32 that is at most `threshold`. A float32 exceeds it if and only if it exceeds `threshold`."""
    nearest = np.float32(threshold)
    return nearest if float(nearest) <= threshold else np.nextafter(nearest, np.float32(-1))


def suppress_sorted_boxes(boxes: NDArray[Any], class_ids: NDArray[Any], iou: float, max_detections: int) -> IndexArray:
    """NMS over `boxes` in descending score order. It processes tiles until it has kept `max_detections` indices."""
    threshold = round_down_to_float32(iou) if boxes.dtype == np.float32 else iou
    coordinates = np.ascontiguousarray(boxes.T)

    def find_overlapping_pairs(candidates: IndexArray, suppressors: IndexArray) -> tuple[IndexArray, IndexArray]:
        """Indices into both arguments of the same-class pairs above `threshold` whose suppressor ranks higher."""
        same_class = class_ids[candidates, None] == class_ids[suppressors]
        rows, columns = np.nonzero(same_class & (candidates[:, None] > suppressors))
        ious = box_iou(coordinates.take(candidates[rows], axis=1), coordinates.take(suppressors[columns], axis=1))
        overlapping = ious > threshold
        return rows[overlapping], columns[overlapping]

    keep_indices = np.empty(0, np.intp)
    for start in range(0, len(boxes), _TILE_SIZE):
        tile = np.arange(start, min(start + _TILE_SIZE, len(boxes)))
        if len(keep_indices):
            tile = np.delete(tile, find_overlapping_pairs(tile, keep_indices)[0])
        keep_mask, (rows, columns) = [True] * len(tile), find_overlapping_pairs(tile, tile)
        # Pairs are sorted by candidate, and a suppressor precedes its candidate, so `keep_mask[suppressor]` is final.
        for candidate, suppressor in zip(rows.tolist(), columns.tolist(), strict=True):
            if keep_mask[suppressor]:
                keep_mask[candidate] = False
        keep_indices = np.concatenate([keep_indices, tile[np.array(keep_mask, bool)]])
        if len(keep_indices) >= max_detections:
            break
    return keep_indices[:max_detections]


def box_iou(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Intersection over union of boxes whose first axis is x1, y1, x2, y2. Two zero-area boxes give NaN."""
    width = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    height = np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)
    intersection = width * height
    with np.errstate(invalid="ignore", divide="ignore"):
        union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
        iou: NDArray[Any] = intersection / union
    return iou

"""The anchor-based head of YOLOv5: one convolution per level, with boxes ordered by (level, anchor, y, x)."""

import numpy as np
from scipy.special import expit

from trtship.bundle import AnchorHead, AnchorLevel
from trtship.export.heads.candidate import FeatureMapsByStride, HeadCandidate
from trtship.types import Float32Array


def propose_anchor_heads(maps_by_stride: FeatureMapsByStride, decoded: Float32Array) -> list[HeadCandidate]:
    """Return at most one candidate, for a `decoded` output of shape (boxes, 5 + classes).

    The anchors are recovered from YOLOv5's formula `box_size = anchor * (2 * sigmoid(logit)) ** 2`.
    """
    value_count = decoded.shape[1]
    feature_maps = [feature_map for level in maps_by_stride.values() for feature_map in level.values()]
    if value_count < 6 or len(feature_maps) != len(maps_by_stride):
        return []
    if any(len(feature_map) % value_count for feature_map in feature_maps):
        return []
    if sum(feature_map.size for feature_map in feature_maps) != decoded.size:
        return []
    level_ends = np.cumsum([feature_map.size // value_count for feature_map in feature_maps])
    levels, reordered_rows = [], []
    for stride, feature_map, rows in zip(maps_by_stride, feature_maps, np.split(decoded, level_ends[:-1]), strict=True):
        anchor_count = len(feature_map) // value_count
        rows_by_anchor = rows.reshape(anchor_count, -1, value_count)
        size_factors = (2 * expit(feature_map.reshape(anchor_count, value_count, -1)[:, 2:4])) ** 2
        size_sums = rows_by_anchor[:, :, 2:4].sum(axis=1, dtype=np.float64)
        anchors = (size_sums / size_factors.sum(axis=2, dtype=np.float64)).round(4)
        levels.append(AnchorLevel(stride, tuple(map(tuple, anchors.tolist()))))
        reordered_rows.append(rows_by_anchor.swapaxes(0, 1).reshape(-1, value_count))
    boxes, objectness, class_scores = np.split(np.concatenate(reordered_rows), [4, 5], axis=1)
    candidate = HeadCandidate(
        AnchorHead(tuple(levels)),
        class_count=value_count - 5,
        tensor_names=[list(level) for level in maps_by_stride.values()],
        raw_outputs=[feature_map.transpose(1, 2, 0) for feature_map in feature_maps],
        expected_rows=np.column_stack([boxes, class_scores * objectness]),
    )
    return [candidate]

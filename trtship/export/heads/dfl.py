"""The DFL (distribution focal loss) head of YOLOv8 and YOLO11: a box convolution and a class convolution per level."""

import numpy as np

from trtship.bundle import DflHead
from trtship.export.heads.candidate import FeatureMapsByStride, HeadCandidate
from trtship.types import Float32Array


def propose_dfl_heads(maps_by_stride: FeatureMapsByStride, decoded: Float32Array) -> list[HeadCandidate]:
    """Return at most two candidates, for a `decoded` output of shape (4 + classes, boxes).

    The two convolutions of a level can have the same channel count, so each is tried as the box branch.
    """
    if any(len(level) != 2 for level in maps_by_stride.values()):
        return []
    class_count, candidates = len(decoded) - 4, []
    for direction in (1, -1):
        levels = [dict(list(level.items())[::direction]) for level in maps_by_stride.values()]
        (box_channels, class_channels), *other_counts = {tuple(map(len, level.values())) for level in levels}
        if class_channels == class_count and box_channels % 4 == 0 and box_channels > 4 and not other_counts:
            candidate = HeadCandidate(
                DflHead(tuple(maps_by_stride), reg_max=box_channels // 4),
                class_count,
                tensor_names=[list(level) for level in levels],
                raw_outputs=[np.concatenate(list(level.values())) for level in levels],
                expected_rows=decoded.T,
            )
            candidates.append(candidate)
    return candidates

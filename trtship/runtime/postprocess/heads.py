"""A detector's outputs as rows of box candidates: the one description that the NumPy and CUDA decoders share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trtship.bundle import AnchorHead, DecodedBoxHead, DflHead, GridHead, ModelSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.runtime.imaging.preprocessing import Shape
from trtship.types import Float32Array

_NO_ANCHORS = ((0, 0),)  # an anchor-free head has one row for each cell


@dataclass(frozen=True)
class HeadLevel:
    """The rows of one output tensor."""

    row_count: int
    transposed: bool  # stored as (values, rows)


@dataclass(frozen=True, eq=False)
class HeadLayout:
    """Each row holds the box values, an objectness if the head has one, and one value for each class.

    With `class_index`, the box values are instead followed by one score and the index of its class.
    """

    levels: tuple[HeadLevel, ...]
    class_count: int
    objectness: bool
    # For a head that is relative to a grid: each row's cell x, cell y, stride, anchor width and anchor height.
    priors: Float32Array | None
    reg_max: int = 0  # DFL bins for each edge of a box; 0 for other heads
    box_format: BoxFormat | None = None  # a pixel format; None for a raw head, whose values are logits
    box_scale: tuple[int, int] | None = None  # the input's width and height, if the boxes are normalized
    class_index: bool = False
    nms: bool = True

    @property
    def row_count(self) -> int:
        return sum(level.row_count for level in self.levels)

    @property
    def value_count(self) -> int:
        return 6 if self.class_index else 4 * max(self.reg_max, 1) + self.objectness + self.class_count

    @cached_property
    def class_columns(self) -> slice:
        """The values of a row that are class scores."""
        return slice(4, 5) if self.class_index else slice(self.value_count - self.class_count, self.value_count)

    def compute_logit_threshold(self, confidence: float) -> np.float32:
        """A conservative lower bound on the raw values of a row whose score exceeds `confidence`."""
        if self.box_format:
            return np.float32(confidence * 0.999)
        clamped = min(confidence, 0.999)
        return np.float32(math.log(clamped / (1 - clamped)) - 0.01 if clamped > 0 else -math.inf)


def get_head_layout(spec: ModelSpec, input_shape: Shape | None = None) -> HeadLayout:
    """The layout of a detector's outputs. `input_shape` is the height and width of a trimmed letterbox."""
    input_shape = input_shape or (spec.preprocessing.height, spec.preprocessing.width)
    return _LAYOUT_BUILDERS[type(spec.head)](spec.head, len(spec.labels), input_shape)


def _build_decoded_box_layout(head: DecodedBoxHead, class_count: int, input_shape: Shape) -> HeadLayout:
    priors = [_create_priors(stride, _NO_ANCHORS, input_shape) for stride in head.strides]
    return HeadLayout(
        (HeadLevel(head.boxes, head.boxes_last),),
        class_count,
        head.objectness,
        priors=np.concatenate(priors) if priors else None,
        box_format=head.box_format.pixel_format,
        box_scale=(input_shape[1], input_shape[0]) if head.box_format.is_normalized else None,
        class_index=head.class_index,
        nms=head.nms,
    )


def _build_anchor_layout(head: AnchorHead, class_count: int, input_shape: Shape) -> HeadLayout:
    levels, priors = _build_grid(head, [level.anchors for level in head.levels], input_shape)
    return HeadLayout(levels, class_count, objectness=True, priors=priors)


def _build_dfl_layout(head: DflHead, class_count: int, input_shape: Shape) -> HeadLayout:
    levels, priors = _build_grid(head, [_NO_ANCHORS] * len(head.strides), input_shape)
    return HeadLayout(levels, class_count, objectness=False, priors=priors, reg_max=head.reg_max)


def _build_grid(
    head: GridHead, anchors_by_level: Sequence[Sequence[Sequence[float]]], input_shape: Shape
) -> tuple[tuple[HeadLevel, ...], Float32Array]:
    """The levels and priors of a head with one row for each cell and anchor, in (y, x, anchor) order."""
    priors = [
        _create_priors(stride, anchors, input_shape)
        for stride, anchors in zip(head.strides, anchors_by_level, strict=True)
    ]
    levels = tuple(HeadLevel(len(rows), transposed=not head.channels_last) for rows in priors)
    return levels, np.concatenate(priors)


def _create_priors(stride: int, anchors: Sequence[Sequence[float]], input_shape: Shape) -> Float32Array:
    height, width = (length // stride for length in input_shape)
    y, x, anchor_index = np.indices((height, width, len(anchors))).reshape(3, -1)
    return np.column_stack([x, y, np.full_like(x, stride), np.array(anchors)[anchor_index]]).astype(np.float32)


# Each detector head has one entry. A builder takes the head, the class count and the input shape.
_LAYOUT_BUILDERS: dict[type, Callable[[Any, int, Shape], HeadLayout]] = {
    AnchorHead: _build_anchor_layout,
    DecodedBoxHead: _build_decoded_box_layout,
    DflHead: _build_dfl_layout,
}

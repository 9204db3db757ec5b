"""The heads of detectors."""

from enum import StrEnum
from typing import ClassVar

import msgspec

from trtship.bundle.heads.base import BaseHead, OutputShapes, Task
from trtship.bundle.input_spec import InputSpec
from trtship.bundle.schema import Record


class AnchorLevel(Record, frozen=True):
    stride: int
    anchors: tuple[tuple[float, ...], ...]  # width and height, in input pixels


class AnchorHead(BaseHead, frozen=True, tag="anchors"):
    """YOLOv5's raw head: one output for each level, shaped (batch, y, x, anchors * (5 + classes)).

    Each anchor has the logits of x, y, width, height, objectness and the classes.
    """

    task: ClassVar[Task] = Task.DETECT
    channels_last: ClassVar[bool] = True

    levels: tuple[AnchorLevel, ...]

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(level.stride for level in self.levels)

    def get_output_shapes(self, input_spec: InputSpec, class_count: int) -> OutputShapes:
        return {
            f"level{index}": (*_get_grid_shape(input_spec, level.stride), len(level.anchors) * (5 + class_count))
            for index, level in enumerate(self.levels)
        }


class DflHead(BaseHead, frozen=True, tag="distances"):
    """The raw head of YOLOv8 and YOLO11: one output for each stride, shaped (batch, 4 * reg_max + classes, y, x).

    For each of a box's left, top, right and bottom, `reg_max` logits give the distribution (DFL) of its distance from
    the cell's centre, in cells. The class logits follow.
    """

    task: ClassVar[Task] = Task.DETECT
    channels_last: ClassVar[bool] = False

    strides: tuple[int, ...]
    reg_max: int = msgspec.field(name="bins")

    def get_output_shapes(self, input_spec: InputSpec, class_count: int) -> OutputShapes:
        return {
            f"level{index}": (4 * self.reg_max + class_count, *_get_grid_shape(input_spec, stride))
            for index, stride in enumerate(self.strides)
        }


class BoxFormat(StrEnum):
    """The meaning of a box's four values. They are in input pixels, or normalized by the input's width and height."""

    CXCYWH = "cxcywh"  # centre x, centre y, width, height
    XYXY = "xyxy"  # left, top, right, bottom
    XYWH = "xywh"  # left, top, width, height
    YXYX = "yxyx"  # top, left, bottom, right
    CXCYWH_NORMALIZED = "cxcywh-normalized"
    XYXY_NORMALIZED = "xyxy-normalized"
    XYWH_NORMALIZED = "xywh-normalized"
    YXYX_NORMALIZED = "yxyx-normalized"
    YOLOX = "yolox"  # the centre's offset from the row's grid cell and the logarithm of the size, both in cells

    @property
    def is_normalized(self) -> bool:
        return self.endswith("-normalized")

    @property
    def pixel_format(self) -> "BoxFormat":
        """The format with the same four values, not normalized."""
        return BoxFormat(self.removesuffix("-normalized"))


class DecodedBoxHead(BaseHead, frozen=True, tag="flat", omit_defaults=True):
    """One output with a row for each box, whose scores are probabilities.

    A row has four values in `box_format`, then an objectness score if `objectness` is true, then a score for each
    class. If `class_index` is true, the four values are instead followed by one score and a class index.
    """

    task: ClassVar[Task] = Task.DETECT

    boxes: int  # the number of boxes
    boxes_last: bool  # (batch, values, boxes) rather than (batch, boxes, values)
    objectness: bool
    box_format: BoxFormat = BoxFormat.CXCYWH
    class_index: bool = False
    nms: bool = True  # false if the network's boxes are final: it is NMS-free, or applies NMS itself
    strides: tuple[int, ...] = ()  # for `BoxFormat.YOLOX`, whose rows are in (stride, y, x) order

    def get_output_shapes(self, input_spec: InputSpec, class_count: int) -> OutputShapes:
        value_count = 6 if self.class_index else 4 + self.objectness + class_count
        return {"boxes": (value_count, self.boxes) if self.boxes_last else (self.boxes, value_count)}


GridHead = AnchorHead | DflHead


def _get_grid_shape(input_spec: InputSpec, stride: int) -> tuple[int, int]:
    return input_spec.height // stride, input_spec.width // stride

"""The in-memory representation of a labelled dataset, independent of its file format."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from trtship.bundle import Task
from trtship.errors import format_truncated_list
from trtship.types import BoolArray, Float64Array, IndexArray

log = logging.getLogger(__name__)


class Box(NamedTuple):
    class_id: int
    xyxy: Sequence[float]  # in pixels, after the EXIF orientation is applied
    crowd: bool = False  # COCO's `iscrowd`: any number of detections inside the box are ignored
    difficult: bool = False  # Pascal VOC's `difficult`: the box is neither a true positive nor a false negative


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """The annotations of one image, as parallel arrays. For a classifier, only `class_id` is meaningful."""

    class_id: IndexArray
    xyxy: Float64Array
    crowd: BoolArray
    ignored: BoolArray  # `crowd` or `difficult`

    @classmethod
    def from_boxes(cls, boxes: Sequence[Box]) -> Self:
        return cls(
            np.array([box.class_id for box in boxes], np.intp),
            np.array([box.xyxy for box in boxes], np.float64).reshape(-1, 4),
            np.array([box.crowd for box in boxes], bool),
            np.array([box.crowd or box.difficult for box in boxes], bool),
        )

    @classmethod
    def from_class_ids(cls, class_ids: Iterable[int]) -> Self:
        return cls.from_boxes([Box(class_id, (0, 0, 0, 0)) for class_id in class_ids])


@dataclass(frozen=True)
class Dataset:
    task: Task
    images: list[Path]
    ground_truths: list[GroundTruth]  # one per image
    class_names: dict[int, str] | None  # by class id. None for YOLO text without a list of names.
    has_class_directories: bool = False  # whether `class_names` are the names of directories
    skipped_box_count: int = 0  # of annotated boxes with no area

    @classmethod
    def from_boxes(
        cls, boxes_by_image: Iterable[tuple[Path, Sequence[Box]]], class_names: dict[int, str] | None
    ) -> Self:
        """Return a detection dataset. A box with no area cannot be matched, so it is skipped and counted."""
        images, ground_truths, skipped_names = [], [], []
        for image, boxes in boxes_by_image:
            valid_boxes = [box for box in boxes if box.xyxy[0] < box.xyxy[2] and box.xyxy[1] < box.xyxy[3]]
            images.append(image)
            ground_truths.append(GroundTruth.from_boxes(valid_boxes))
            skipped_names += [image.name] * (len(boxes) - len(valid_boxes))
        if count := len(skipped_names):
            image_names = format_truncated_list(dict.fromkeys(skipped_names))
            log.warning("Skipped %d box%s with zero area, in %s", count, "es" * (count > 1), image_names)
        return cls(Task.DETECT, images, ground_truths, class_names, skipped_box_count=count)

    def exclude_images(self, excluded_images: Collection[Path]) -> Self:
        """Return a copy without `excluded_images` and their ground truth."""
        indices = [index for index, image in enumerate(self.images) if image not in excluded_images]
        return replace(
            self,
            images=[self.images[index] for index in indices],
            ground_truths=[self.ground_truths[index] for index in indices],
        )

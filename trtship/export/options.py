"""The user's export options."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from trtship.bundle.input_spec import IMAGENET_MEAN, IMAGENET_STD, MAX_SIZE, ImageSize, to_image_size
from trtship.errors import OptionError
from trtship.types import StrPath

MAX_NORMALIZATION_VALUE = 1.5  # a larger mean or std was meant for pixel values from 0 to 255

MeanStd = tuple[tuple[float, ...], tuple[float, ...]]  # one value per channel in each


class Normalization(StrEnum):
    """A named mean and standard deviation, for pixel values from 0 to 1."""

    IMAGENET = "imagenet"
    UNIT = "unit"  # 0 to 1
    SYMMETRIC = "symmetric"  # -1 to 1
    NONE = "none"  # 0 to 255

    def get_mean_std(self, channels: int) -> MeanStd:
        """Return one mean and one std per channel, in RGB order. For one channel, ImageNet's are averaged."""
        if self == Normalization.IMAGENET:
            return (IMAGENET_MEAN, IMAGENET_STD) if channels == 3 else ((0.449,), (0.226,))
        mean, std = {"unit": (0.0, 1.0), "symmetric": (0.5, 0.5), "none": (0.0, 1 / 255)}[self]
        return (mean,) * channels, (std,) * channels


@dataclass(frozen=True)
class ExportOptions:
    """Overrides of the settings that export takes from the model's source. None keeps the source's setting.

    Attributes:
        weights: A checkpoint to load into the architecture.
        size: The input size in pixels: the side of a square, "HxW" or (height, width). Read it with `parse_size`.
        task: "classify", "multi-label", "detect" or "raw".
        labels: The class names, a mapping between index and name, or a text, JSON or YAML file with either.
        resize: "crop", "squash" or "letterbox".
        mean: The normalization mean, for pixel values from 0 to 1: one value, or one per channel in `channel_order`.
        std: The normalization standard deviation, in the same form as `mean`.
        boxes_last: Whether a detector's output is (batch, values, boxes) rather than (batch, boxes, values).
            Required only if both axes match the number of labels.
        box_format: The encoding of a detector's boxes.
        trust_code: Allow loading a model file that can execute code.
        normalization: "imagenet", "unit", "symmetric" or "none", instead of `mean` and `std`.
        channel_order: "rgb" or "bgr".
        pad_value: The value of letterbox padding, from 0 to 255.
        pad_align: The position of the image inside the letterbox: "center" or "top-left".
    """

    weights: StrPath | None = None
    size: int | str | Sequence[int] | None = None
    task: str | None = None
    labels: StrPath | Sequence[str] | Mapping[int, str] | Mapping[str, int] | None = None
    resize: str | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    boxes_last: bool | None = None
    box_format: str | None = None
    trust_code: bool = False
    normalization: str | None = None
    channel_order: str | None = None
    pad_value: int | None = None
    pad_align: str | None = None

    def __post_init__(self) -> None:
        if self.normalization is not None and (self.mean is not None or self.std is not None):
            raise OptionError(
                f"normalization={self.normalization} already sets the mean and the std, but got mean={self.mean} and "
                f"std={self.std} as well.",
                remedy="Pass either --normalization, or --mean and --std.",
            )

    def parse_size(self) -> ImageSize | None:
        """Return `size` as one integer for a square, or as (height, width). Raises OptionError if it is invalid."""
        return None if self.size is None else parse_image_size(self.size)


def parse_image_size(size: int | str | Sequence[int]) -> ImageSize:
    """Convert N, "N", "HxW" or (height, width) to an `ImageSize`. Raises OptionError for any other value."""
    try:
        values: Any = list(map(int, size.lower().split("x"))) if isinstance(size, str) else size
        sides = list(map(operator.index, values if isinstance(values, Sequence) else [values]))
    except (TypeError, ValueError):
        sides = []
    if len(sides) not in (1, 2) or not all(1 <= side <= MAX_SIZE for side in sides):
        raise OptionError(
            f"size must be from 1 to {MAX_SIZE} pixels, as N or HxW, got {size!r}.",
            remedy="Pass one integer for a square, or the height and the width, as in --size 384x640.",
        )
    return to_image_size(sides[0], sides[-1])

"""The input spec: the tensor that a network takes, and how an image is converted to it."""

from enum import StrEnum
from typing import Literal, Self

from trtship.bundle.schema import Record
from trtship.errors import OptionError

INPUT_NAME = "images"
MAX_SIZE = 4096
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
YOLO_PAD_VALUE = 114

ImageSize = int | tuple[int, int]  # the side of a square, or (height, width)


def to_height_width(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def to_image_size(height: int, width: int) -> ImageSize:
    """The stored form of a size: one integer for a square, as in format 1."""
    return height if height == width else (height, width)


class Resize(StrEnum):
    CROP = "crop"  # resize the shorter edge to `resize_to`, then centre-crop
    SQUASH = "squash"  # resize both edges to `resize_to`, then centre-crop
    LETTERBOX = "letterbox"  # resize the longer edge to `resize_to`, then pad with `pad_value`


class Interpolation(StrEnum):
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"


class ChannelOrder(StrEnum):
    RGB = "rgb"
    BGR = "bgr"


class PadAlign(StrEnum):
    CENTER = "center"
    TOP_LEFT = "top-left"


class InputSpec(Record, frozen=True):
    """The network's input is `(resized / 255 - mean) / std`, with the shape `(batch, *shape)`.

    A `Literal` lists the values that preprocessing implements, so a manifest with any other value is rejected.

    Attributes:
        resize: How an image is fitted to the input: `crop`, `squash` or `letterbox`.
        size: The serialized value of `height` and `width`, in pixels. Read those properties instead.
        resize_to: The length in pixels that `resize` scales the image to, before cropping or padding.
        interpolation: The resampling filter.
        mean: The per-channel mean, for values from 0 to 1.
        std: The per-channel standard deviation, for values from 0 to 1.
        channels: The number of input channels.
        channel_order: The order of the colour channels.
        layout: The axis order of the input tensor.
        dtype: The element type of the input tensor.
        pad_value: The value of letterbox padding, from 0 to 255.
        pad_align: The position of the image inside the letterbox.
    """

    resize: Resize
    size: ImageSize
    resize_to: ImageSize
    interpolation: Interpolation = Interpolation.BILINEAR
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    channels: Literal[1, 3] = 3
    channel_order: ChannelOrder = ChannelOrder.RGB
    layout: Literal["nchw"] = "nchw"
    dtype: Literal["float32"] = "float32"
    pad_value: int = YOLO_PAD_VALUE
    pad_align: PadAlign = PadAlign.CENTER

    def __post_init__(self) -> None:
        for side, resized_side in zip(to_height_width(self.size), to_height_width(self.resize_to), strict=True):
            if not 1 <= side <= MAX_SIZE:
                raise OptionError(f"size must be from 1 to {MAX_SIZE} pixels, got {self.size}.")
            if not side <= resized_side <= 2 * MAX_SIZE:
                raise OptionError(f"resize_to must be from size ({self.size}) to {2 * MAX_SIZE}, got {self.resize_to}.")
        if len(self.mean) != self.channels or len(self.std) != self.channels or min(self.std) <= 0:
            raise OptionError(
                f"mean and std must have {self.channels} values each and std must be positive, "
                f"got mean={self.mean} and std={self.std}."
            )
        if not 0 <= self.pad_value <= 255:
            raise OptionError(f"pad_value must be from 0 to 255, got {self.pad_value}.")
        if self.resize == Resize.LETTERBOX and (self.resize_to, self.interpolation) != (self.size, "bilinear"):
            raise OptionError(
                f"resize=letterbox requires interpolation=bilinear and resize_to={self.size}, "
                f"got {self.interpolation} and {self.resize_to}."
            )

    @classmethod
    def for_yolo(cls, size: ImageSize) -> Self:
        """Return YOLO's input spec: a letterbox of `size` by `size` pixels, with values from 0 to 1."""
        return cls(Resize.LETTERBOX, size, size, mean=(0.0, 0.0, 0.0), std=(1.0, 1.0, 1.0))

    @property
    def height(self) -> int:
        return to_height_width(self.size)[0]

    @property
    def width(self) -> int:
        return to_height_width(self.size)[1]

    @property
    def is_bgr(self) -> bool:
        """Whether the colour channels are reversed. `channel_order` has no effect on a single channel."""
        return self.channel_order == ChannelOrder.BGR and self.channels == 3

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image's input tensor, in `layout` order."""
        return self.channels, self.height, self.width

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of one resized uint8 image, before normalization: (height, width, channels)."""
        return self.height, self.width, self.channels

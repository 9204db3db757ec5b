"""Resizes and normalizes a decoded image. Calibration, evaluation and serving all use this implementation.

A decoded image is always RGB. A resized image is always a uint8 array of `InputSpec.image_shape` with the network's own
channels (RGB, BGR or luma), so only `resize_image` converts channels. cuda/preprocess.cu is the GPU counterpart.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from trtship.bundle import InputSpec, Interpolation, Resize
from trtship.bundle.input_spec import PadAlign, to_height_width
from trtship.runtime.imaging.images import Pixels, RgbImage, get_image_size, to_pil_image
from trtship.types import Float32Array

Shape = tuple[int, int]  # (height, width)

FILTER_RADIUS = {Interpolation.BILINEAR: 1, Interpolation.BICUBIC: 2}

_PILLOW_FILTERS = {Interpolation.BILINEAR: Image.Resampling.BILINEAR, Interpolation.BICUBIC: Image.Resampling.BICUBIC}


class ResizeTransform(NamedTuple):
    """An image's original size, and its size and offset in the network's input. A crop has a negative offset."""

    width: int
    height: int
    resized_width: int
    resized_height: int
    left: int
    top: int

    def get_source_window(self, input_width: int, input_height: int) -> tuple[float, float, float, float]:
        """Return the region (x0, y0, x1, y1) of the original image that the network's input covers."""
        x0, x1 = ((edge - self.left) * self.width / self.resized_width for edge in (0, input_width))
        y0, y1 = ((edge - self.top) * self.height / self.resized_height for edge in (0, input_height))
        return x0, y0, x1, y1

    def remove_padding(self, letterbox: Pixels) -> Pixels:
        """Return the unpadded region of `letterbox`, as a view."""
        return letterbox[self.top : self.top + self.resized_height, self.left : self.left + self.resized_width]

    def with_source_size(self, size: tuple[int, int]) -> "ResizeTransform":
        """Return the transform for a downscaled copy of the image, whose (width, height) is `size`."""
        return self._replace(width=size[0], height=size[1])

    def to_original(self, xyxy: Float32Array) -> Float32Array:
        """Map boxes from the network's input to the original image, and clip them to its bounds."""
        scale = np.array([self.width / self.resized_width, self.height / self.resized_height] * 2, np.float32)
        scaled = (xyxy - np.array([self.left, self.top] * 2, np.float32)) * scale
        clipped: Float32Array = scaled.clip(0, np.array([self.width, self.height] * 2, np.float32))
        return clipped


def create_identity_transform(input_spec: InputSpec) -> ResizeTransform:
    """Return the transform of an image that already has the network's input size."""
    return ResizeTransform(input_spec.width, input_spec.height, input_spec.width, input_spec.height, 0, 0)


def compute_resize_transform(width: int, height: int, input_spec: InputSpec) -> ResizeTransform:
    """Compute the transform of a `width` x `height` image, with torchvision's rounding, or YOLO's for a letterbox."""
    input_width, input_height = input_spec.width, input_spec.height
    if input_spec.resize == Resize.LETTERBOX:
        scale = min(input_width / width, input_height / height)
        resized_width, resized_height = round(width * scale) or 1, round(height * scale) or 1
        left, top = (input_width - resized_width) // 2, (input_height - resized_height) // 2
        if input_spec.pad_align == PadAlign.TOP_LEFT:
            left = top = 0
    else:
        resized_height, resized_width = to_height_width(input_spec.resize_to)
        if input_spec.resize == Resize.CROP:
            resized_width, resized_height = _compute_covering_size(width, height, resized_width, resized_height)
        left, top = -round((resized_width - input_width) / 2), -round((resized_height - input_height) / 2)
    return ResizeTransform(width, height, resized_width, resized_height, left, top)


def _compute_covering_size(width: int, height: int, min_width: int, min_height: int) -> tuple[int, int]:
    """Scale (width, height) uniformly to the smallest size that covers `min_width` x `min_height`."""
    if min_width == min_height:  # torchvision's Resize truncates the longer edge
        min_dimension = min(width, height)
        return min_width * width // min_dimension, min_height * height // min_dimension
    ratio = min(width / min_width, height / min_height)  # timm's ResizeKeepRatio rounds it
    return round(width / ratio), round(height / ratio)


def resize_image(
    image: RgbImage, input_spec: InputSpec, original_size: tuple[int, int] | None = None
) -> tuple[Pixels, ResizeTransform]:
    """Resize `image` to `input_spec.image_shape`, and convert it to the network's channels.

    `original_size` is its (width, height) before a reduced decode.
    """
    transform = compute_resize_transform(*(original_size or get_image_size(image)), input_spec)
    if input_spec.channels == 1:  # before resizing, which rounds and clips, and so does not commute with the conversion
        image = to_pil_image(image).convert("L")
    if input_spec.resize == Resize.LETTERBOX:
        pixels = np.full(input_spec.image_shape, input_spec.pad_value, np.uint8)
        resized_size = transform.resized_width, transform.resized_height
        cv2.resize(np.asarray(image), resized_size, transform.remove_padding(pixels), interpolation=cv2.INTER_LINEAR)
    else:
        image = to_pil_image(image)
        window = _resample_window(image, transform.with_source_size(image.size), input_spec)
        pixels = np.asarray(window).reshape(input_spec.image_shape)
    if input_spec.is_bgr:  # after resizing, when there are usually fewer pixels
        pixels = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))
    return pixels, transform


def get_rectangular_shapes(size: int, stride: int) -> list[Shape]:
    """Return the trimmed shapes of a square letterbox for 16:9, 3:2 and 4:3 in both orientations, smallest first.

    A multiple of `stride` is removed from both edges, so the image keeps the grid alignment that it has in the square.
    Recomputing the padding, as YOLO's scripts do, shifts it by a fraction of a cell, which changes every score.
    """
    margins = sorted({size * percent // 100 // stride * stride for percent in (20, 15, 10)} - {0}, reverse=True)
    return [shape for margin in margins for shape in ((size - 2 * margin, size), (size, size - 2 * margin))]


def trim_letterbox(
    letterbox: Pixels, transform: ResizeTransform, shapes: Sequence[Shape]
) -> tuple[Pixels, ResizeTransform]:
    """Crop `letterbox` to the first of `shapes` that removes only padding, if there is one."""
    for height, width in shapes:
        if transform.resized_height <= height and transform.resized_width <= width:
            letterbox_height, letterbox_width, _ = letterbox.shape
            # With pad_align=top-left, the offsets are 0, and only the bottom or the right edge is trimmed.
            top = transform.top and (letterbox_height - height) // 2
            left = transform.left and (letterbox_width - width) // 2
            return letterbox[top : top + height, left : left + width], transform._replace(
                top=transform.top - top, left=transform.left - left
            )
    return letterbox, transform


def _resample_window(image: Image.Image, transform: ResizeTransform, input_spec: InputSpec) -> Image.Image:
    """Resample only the crop window. Resizing a 20000x20 image before cropping would allocate 150 MB.

    The horizontal pass runs first, as in PyTorch. Pillow 13 would order the passes by shape, and round differently.
    """
    width, height = input_spec.width, input_spec.height
    x0, y0, x1, y1 = transform.get_source_window(width, height)
    support = FILTER_RADIUS[input_spec.interpolation] * max(transform.height / transform.resized_height, 1) + 1
    start_row, end_row = max(int(y0 - support), 0), min(int(y1 + support) + 1, transform.height)
    row_count = end_row - start_row
    # Skip the crop if it costs more than the rows that it saves, or would trigger Pillow's decompression bomb check.
    if row_count < transform.height * 0.8 and row_count * transform.width <= (Image.MAX_IMAGE_PIXELS or np.inf):
        image, y0, y1 = image.crop((0, start_row, transform.width, end_row)), y0 - start_row, y1 - start_row
    pillow_filter = _PILLOW_FILTERS[input_spec.interpolation]
    horizontal_pass = image.resize((width, image.height), pillow_filter, box=(x0, 0, x1, image.height))
    return horizontal_pass.resize((width, height), pillow_filter, box=(0, y0, width, y1))


@cache
def build_normalization_lut(input_spec: InputSpec) -> Float32Array:
    """Build the (channels, 256) lookup table from each uint8 value to its normalized value."""
    mean, std = (np.array(values, np.float32)[:, None] for values in (input_spec.mean, input_spec.std))
    return np.asarray((np.arange(256, dtype=np.float32) / np.float32(255) - mean) / std, np.float32)


def normalize_pixels(pixels: Pixels, input_spec: InputSpec) -> Float32Array:
    """Convert an NHWC batch of resized images to the network's normalized float32 NCHW input."""
    tensor = np.empty((len(pixels), input_spec.channels, *pixels.shape[1:3]), np.float32)
    for image, planes in zip(pixels, tensor, strict=True):
        for channel, lut, plane in zip(cv2.split(image), build_normalization_lut(input_spec), planes, strict=True):
            cv2.LUT(channel, lut, plane)
    return tensor


def create_input_tensor(image: RgbImage, input_spec: InputSpec) -> Float32Array:
    """Resize and normalize `image`, and return it as a batch of one."""
    return normalize_pixels(resize_image(image, input_spec)[0][None], input_spec)

"""Converts every supported host input type to an 8-bit RGB image, with EXIF orientation applied."""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trtship.errors import ImageError
from trtship.runtime.imaging.device_arrays import SupportsCudaArrayInterface
from trtship.runtime.imaging.formats import (
    EncodedImage,
    apply_exif_orientation,
    check_dimensions,
    read_file,
    translate_decode_errors,
)

Pixels = NDArray[np.uint8]
# Each stage converts to the representation that it needs, which avoids redundant copies between Pillow and NumPy.
RgbImage = Image.Image | Pixels
BytesLike = bytes | bytearray | memoryview
ImageInput = BytesLike | str | os.PathLike[str] | Image.Image | NDArray[Any] | SupportsCudaArrayInterface


def decode_image(data: BytesLike) -> Pixels:
    """Decode an image at full resolution.

    The EXIF orientation is applied, and transparent pixels are composited on white.

    Args:
        data: The contents of an image file. The format is detected from its signature.

    Returns:
        A uint8 RGB array with shape (height, width, 3).

    Raises:
        ImageError: If `data` is not a supported image, is truncated or corrupt, or exceeds a size limit.
    """
    return np.array(convert_to_rgb(EncodedImage(data).decode()))


def load_rgb_image(image: object, *, bgr: bool = False) -> RgbImage:
    """Load bytes, a path, a PIL image or an array at full resolution. `bgr` applies to arrays. Raises ImageError."""
    if isinstance(image, np.ndarray):
        return convert_array_to_rgb(image, bgr)
    if isinstance(image, str | os.PathLike):
        image = read_file(image)
    if isinstance(image, BytesLike):
        return convert_to_rgb(EncodedImage(image).decode())
    if isinstance(image, Image.Image):
        check_dimensions(*image.size)
        with translate_decode_errors():
            return convert_to_rgb(apply_exif_orientation(image))
    raise ImageError(
        "bad_input",
        f"image must be bytes, a path, a PIL image, a uint8 NumPy array or a device array, got {type(image).__name__}. "
        "Use predict_batch or stream for several images.",
    )


def get_image_size(image: RgbImage) -> tuple[int, int]:
    """Return (width, height)."""
    return image.size if isinstance(image, Image.Image) else (image.shape[1], image.shape[0])


def to_pil_image(image: RgbImage) -> Image.Image:
    return image if isinstance(image, Image.Image) else Image.fromarray(image)


def read_oriented_size(path: Path) -> tuple[int, int]:
    """Read an image's (width, height) after EXIF orientation from its header."""
    return EncodedImage(read_file(path)).get_oriented_size()


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert any Pillow mode to RGB, compositing transparent pixels on white."""
    with translate_decode_errors():
        if image.mode.startswith(("I", "F")):
            image = _rescale_to_uint8(image)
        if image.has_transparency_data:
            rgba = image if image.mode == "RGBA" else image.convert("RGBA")
            image = Image.new("RGB", image.size, "white")
            image.paste(rgba, mask=rgba)
        return image if image.mode == "RGB" else image.convert("RGB")


def _rescale_to_uint8(image: Image.Image) -> Image.Image:
    """Rescale 16-bit greyscale, or floats from 0 to 1, to 8 bits. `Image.convert` would clip them instead."""
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values, posinf=0)
        return Image.fromarray((values * 255 + 0.5 if values.max() <= 1 else values).clip(0, 255).astype(np.uint8))
    # Mode "I" (int32) contains 16-bit samples for a PPM, but often only 8-bit samples for other formats.
    has_8_bit_range = image.mode == "I" and image.format != "PPM" and values.max() <= 255
    greyscale = (values.clip(0, 65535) >> (0 if has_8_bit_range else 8)).astype(np.uint8)
    greyscale[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(greyscale)


def convert_array_to_rgb(array: NDArray[Any], bgr: bool) -> RgbImage:
    """Convert a uint8 array with 1, 3 or 4 channels. A contiguous RGB array is not copied. Raises ImageError."""
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.dtype != np.uint8 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise ImageError(
            "bad_input",
            "An image array must be uint8 with shape (height, width) or (height, width, 1, 3 or 4), got "
            f"{array.dtype} {array.shape}. Pass an encoded image as bytes.",
        )
    check_dimensions(array.shape[1], array.shape[0])
    if bgr and array.ndim == 3:
        array = cv2.cvtColor(array, cv2.COLOR_BGR2RGB if array.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)
    if array.ndim == 3 and array.shape[2] == 3:
        return np.ascontiguousarray(array)
    return convert_to_rgb(Image.fromarray(array))

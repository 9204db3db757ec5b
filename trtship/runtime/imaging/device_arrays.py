"""Images in GPU memory, from any library that implements the CUDA Array Interface."""

import sys
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from trtship.errors import ImageError
from trtship.runtime.imaging.formats import check_dimensions

_DEFAULT_STREAM = 1  # CU_STREAM_LEGACY, which is also 1 in the CUDA Array Interface


class SupportsCudaArrayInterface(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True, eq=False)
class DeviceImage:
    pointer: int  # the device address of the first pixel's red channel
    size: tuple[int, int]  # (width, height)
    strides: tuple[int, int, int]  # the row, pixel and channel strides in bytes
    stream: int  # the CUDA stream that may have pending writes to the array
    owner: object  # a reference to the array, which prevents its deallocation


def to_device_image(image: object, *, bgr: bool = False) -> DeviceImage | None:
    """Wrap a device array without copying it, or return None if `image` is not one.

    Call this on the thread that created the array, because PyTorch's current stream is thread-local. Raises ImageError
    for an unsupported dtype, shape or size.
    """
    interface = getattr(image, "__cuda_array_interface__", None)
    if interface is None:
        return None
    shape, strides = tuple(interface["shape"]), interface.get("strides")
    if np.dtype(interface["typestr"]) != np.uint8 or len(shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        raise ImageError(
            "bad_input",
            "A device array must be uint8 with shape (height, width) or (height, width, 1 or 3), got "
            f"{np.dtype(interface['typestr'])} {shape}. Pass a view, such as permute(1, 2, 0) or [..., :3].",
        )
    height, width, channels = (*shape, 1)[:3]
    check_dimensions(width, height)
    row_stride, pixel_stride, channel_stride = (*strides, 0)[:3] if strides else (width * channels, channels, 1)
    pointer, channel_stride = int(interface["data"][0]), channel_stride * (channels == 3)
    if bgr:
        pointer, channel_stride = pointer + 2 * channel_stride, -channel_stride
    stream = _get_producer_stream(image, interface)
    return DeviceImage(pointer, (width, height), (row_stride, pixel_stride, channel_stride), stream, image)


def _get_producer_stream(image: Any, interface: dict[str, Any]) -> int:
    """PyTorch and PyCUDA omit `interface["stream"]`, although their current or default stream may have pending work."""
    torch = sys.modules.get("torch")
    if torch and isinstance(image, torch.Tensor):
        return int(torch.cuda.current_stream(image.device).cuda_stream) or _DEFAULT_STREAM
    return interface.get("stream") or _DEFAULT_STREAM

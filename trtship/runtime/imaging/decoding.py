"""Decodes images at the lowest resolution that a network needs, within a memory limit that all threads share."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image

from trtship.bundle import InputSpec
from trtship.runtime.cpu import release_freed_memory
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.formats import (
    MAX_BYTES,
    MAX_JPEG_PIXELS,
    MAX_PIXELS,
    EncodedImage,
    check_byte_count,
    check_dimensions,
    read_file,
    translate_decode_errors,
)
from trtship.runtime.imaging.images import (
    BytesLike,
    Pixels,
    RgbImage,
    convert_array_to_rgb,
    convert_to_rgb,
    get_image_size,
    load_rgb_image,
)
from trtship.runtime.imaging.jpeg import check_scan_count
from trtship.runtime.imaging.jpeg_fast_path import decode_with_simplejpeg, parse_fast_path_header
from trtship.runtime.imaging.preprocessing import ResizeTransform, compute_resize_transform, resize_image

# Takes a byte count. Returns a flat buffer and its address, which is 0 unless the buffer is in pinned memory.
Allocator = Callable[[int], tuple[Pixels, int]]
CleanupStack = list[Callable[[], None]]

_MIN_OVERSAMPLING = 1.5  # decoded pixels per network input pixel, along each axis, after a reduced decode
_HEAP_TRIM_THRESHOLD_PIXELS = 13_000_000  # after a larger image, freed memory is returned to the operating system
_BYPASS_DIVISOR = 32


@dataclass(slots=True, eq=False)
class DecodedImage:
    pixels: RgbImage | DeviceImage
    size: tuple[int, int]  # the original (width, height) after EXIF orientation; `pixels` may be downscaled
    pinned_address: int = 0  # the address of `pixels` if it is a contiguous array in pinned memory


def allocate_pageable(byte_count: int) -> tuple[Pixels, int]:
    """The default `Allocator`. Raises ImageError if the process is out of memory."""
    with translate_decode_errors():
        return np.empty(byte_count, np.uint8), 0


class WeightedSemaphore:
    """A FIFO semaphore. An amount over `capacity` waits for exclusive use; one under `capacity / 32` bypasses it."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._acquired_amount = capacity, 0
        self._queue_lock, self._release_condition = threading.Lock(), threading.Condition()

    def acquire(self, amount: int, cleanups: CleanupStack) -> None:
        """Block until `amount` is available, and append the callback that releases it to `cleanups`."""
        if amount * _BYPASS_DIVISOR < self._capacity:
            return
        with self._queue_lock, self._release_condition:
            self._release_condition.wait_for(
                lambda: not self._acquired_amount or self._acquired_amount + amount <= self._capacity
            )
            self._acquired_amount += amount
            cleanups.append(partial(self._release, amount))

    def _release(self, amount: int) -> None:
        with self._release_condition:
            self._acquired_amount -= amount
            self._release_condition.notify()


class Decoder:
    """A thread-safe decoder for the networks in `input_specs`. If there are none, it decodes at full resolution."""

    def __init__(self, input_specs: Sequence[InputSpec], allocate: Allocator = allocate_pageable) -> None:
        self._input_specs, self._allocate = input_specs, allocate
        # A resized image's longer edge is at least as long as the shorter edge of the network's input.
        input_dimension = max((min(input_spec.height, input_spec.width) for input_spec in input_specs), default=np.inf)
        self._min_reducible_dimension = 2 * _MIN_OVERSAMPLING * input_dimension
        self._byte_semaphore, self._pixel_semaphore = WeightedSemaphore(MAX_BYTES), WeightedSemaphore(MAX_PIXELS)

    def decode[Output](self, consume: Callable[[DecodedImage], Output], image: object, bgr: bool = False) -> Output:
        """Decode `image` and return `consume(decoded)`. It counts against the memory limit until `consume` returns."""
        cleanups: CleanupStack = []
        try:
            return consume(self._decode(image, bgr, cleanups))
        finally:
            while cleanups:
                cleanups.pop()()

    def _decode(self, image: object, bgr: bool, cleanups: CleanupStack) -> DecodedImage:
        if isinstance(image, np.ndarray):
            pixels = convert_array_to_rgb(image, bgr)
            return DecodedImage(pixels, get_image_size(pixels))
        if isinstance(image, BytesLike):
            return self._decode_bytes(image, cleanups)
        if isinstance(image, DeviceImage):
            return DecodedImage(image, image.size)
        if isinstance(image, str | os.PathLike):
            with suppress(OSError, ValueError):  # `read_file` raises the same failure as an ImageError
                self._byte_semaphore.acquire(os.stat(image).st_size, cleanups)  # noqa: PTH116
            return self._decode_bytes(read_file(image), cleanups)
        if isinstance(image, Image.Image):
            self._acquire_pixels(image.width * image.height, cleanups)
        pixels = load_rgb_image(image)
        return DecodedImage(pixels, get_image_size(pixels))

    def _decode_bytes(self, data: BytesLike, cleanups: CleanupStack) -> DecodedImage:
        check_byte_count(data.nbytes if isinstance(data, memoryview) else len(data))
        data = bytes(data)
        if header := parse_fast_path_header(data):
            width, height, scan_offset, is_multi_scan = header
            check_dimensions(width, height, MAX_JPEG_PIXELS)
            if is_multi_scan:
                check_scan_count(data, scan_offset)
            denominator = self._select_scale_denominator(width, height)
            scaled_width, scaled_height = -(-width // denominator), -(-height // denominator)
            # For a multi-scan file, libjpeg buffers the DCT coefficients of the full-resolution image.
            self._acquire_pixels(width * height if is_multi_scan else scaled_width * scaled_height, cleanups)
            buffer, address = self._allocate(3 * scaled_width * scaled_height)
            pixels = decode_with_simplejpeg(data, scaled_width, scaled_height, buffer)
            if pixels is not None:
                return DecodedImage(pixels, (width, height), address)
            del buffer
        encoded = EncodedImage(data)
        encoded.set_scale_denominator(self._select_scale_denominator(*encoded.size))
        if not header:  # the fast path has already acquired its pixels, and a second acquisition could deadlock
            self._acquire_pixels(encoded.buffered_pixel_count, cleanups)
        image = convert_to_rgb(encoded.decode())
        return DecodedImage(image, encoded.get_oriented_size() if encoded.is_downscaled else image.size)

    def _select_scale_denominator(self, width: int, height: int) -> int:
        """Return the largest JPEG scale denominator that keeps `_MIN_OVERSAMPLING` for every network."""
        if max(width, height) < self._min_reducible_dimension:
            return 1
        transforms = [compute_resize_transform(width, height, input_spec) for input_spec in self._input_specs]
        ratio = min(min(width / transform.resized_width, height / transform.resized_height) for transform in transforms)
        return next((denominator for denominator in (8, 4, 2) if denominator * _MIN_OVERSAMPLING <= ratio), 1)

    def _acquire_pixels(self, pixel_count: int, cleanups: CleanupStack) -> None:
        self._pixel_semaphore.acquire(pixel_count, cleanups)
        if pixel_count > _HEAP_TRIM_THRESHOLD_PIXELS:
            cleanups.append(release_freed_memory)


def preprocess_image(image: object, input_spec: InputSpec) -> Pixels:
    """Decode and resize `image` to `input_spec.image_shape`, without normalizing it."""
    return preprocess_with_transform(image, input_spec)[0]


def preprocess_with_transform(
    image: object, input_spec: InputSpec, *, exact: bool = False
) -> tuple[Pixels, ResizeTransform]:
    """Decode and resize `image`, and return its resize transform too. `exact` disables reduced JPEG decoding."""
    pixels, original_size = (load_rgb_image(image), None) if exact else decode_for_network(image, input_spec)
    return resize_image(pixels, input_spec, original_size)


def decode_for_network(image: object, input_spec: InputSpec) -> tuple[RgbImage, tuple[int, int]]:
    """Return the decoded image, which may be downscaled, and the original (width, height)."""
    decoded = Decoder([input_spec]).decode(lambda decoded: decoded, image)
    assert not isinstance(decoded.pixels, DeviceImage)
    return decoded.pixels, decoded.size

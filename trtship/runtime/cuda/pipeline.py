"""The pipeline for networks on a GPU."""

import itertools
import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import cast

import numpy as np

from trtship.bundle import EngineBindings, ModelSpec
from trtship.errors import ImageError
from trtship.runtime.cuda.driver import CudaStream, Launcher, get_primary_context
from trtship.runtime.cuda.memory import PinnedPool
from trtship.runtime.cuda.slot import ExecutionSlot, NetworkFactory, list_buckets
from trtship.runtime.imaging.decoding import DecodedImage, allocate_pageable
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.images import Pixels, get_image_size
from trtship.runtime.imaging.preprocessing import (
    ResizeTransform,
    compute_resize_transform,
    create_identity_transform,
    resize_image,
)
from trtship.runtime.pipelines.interface import PreprocessedImage, ResourcePool
from trtship.runtime.results import Outcome, PredictOptions
from trtship.types import Float32Array

SLOT_COUNT = 2
_MAX_UPLOADED_PIXELS = 1 << 22  # the host resizes a larger image, which bounds the memory of the queue


class CudaPipeline:
    """Each execution slot has its own stream and buffers, so one batch is uploaded while another is computed."""

    def __init__(
        self,
        gpu: int,
        spec: ModelSpec,
        bindings: EngineBindings,
        max_batch: int,
        create_network: NetworkFactory,
        slot_count: int = SLOT_COUNT,
    ) -> None:
        self.max_batch, self.max_concurrency = max_batch, slot_count
        self._input_spec = input_spec = spec.preprocessing
        self._context = get_primary_context(gpu)
        self._pool = PinnedPool(self._context, min_block_size=math.prod(input_spec.image_shape))
        self._get_transform = lru_cache(1024)(lambda width, height: compute_resize_transform(width, height, input_spec))
        capture_lock, slots = threading.Lock(), []
        with ExitStack() as owner:
            owner.callback(self._pool.close)
            for _ in range(slot_count):
                owner.callback((stream := CudaStream(gpu)).close)
                slots.append(ExecutionSlot(stream, spec, bindings, max_batch, create_network, capture_lock))
                owner.callback(slots[-1].close)
            self._slots, self._owner = ResourcePool(slots), owner.pop_all()

    def allocate_pixels(self, size: int) -> tuple[Pixels, int]:
        return self._pool.allocate_buffer(size) if size <= 3 * _MAX_UPLOADED_PIXELS else allocate_pageable(size)

    def validate_device_image(self, image: DeviceImage) -> None:
        with self._context:
            if not self._context.can_access_pointer(image.pointer):
                raise ImageError(
                    "bad_input",
                    f"The device array is not in the primary context of the model's GPU, cuda:{self._context.index}. "
                    "Allocate it there; with PyCUDA, import pycuda.autoprimaryctx instead of pycuda.autoinit.",
                )
            self._context.synchronize_stream(image.stream)

    def prepare_image(self, decoded: DecodedImage) -> PreprocessedImage:
        pixels, transform = decoded.pixels, self._get_transform(*decoded.size)
        if decoded.pinned_address or isinstance(pixels, DeviceImage):
            return PreprocessedImage(cast("Pixels | DeviceImage", pixels), transform, False, decoded.pinned_address)
        width, height = get_image_size(pixels)
        if width * height > _MAX_UPLOADED_PIXELS:
            return self._copy_to_pinned(*resize_image(pixels, self._input_spec, decoded.size), resized=True)
        return self._copy_to_pinned(np.asarray(pixels), transform, resized=False)

    def run_batch(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions, *, low_latency: bool = True
    ) -> list[Outcome]:
        slot = self._slots.acquire()
        try:
            return slot.run_batch(batch, options, low_latency)
        finally:
            self._slots.release(slot)

    def warm_up(self, options: PredictOptions) -> None:
        pixels = np.zeros(self._input_spec.image_shape, np.uint8)
        blank_image = self._copy_to_pinned(pixels, create_identity_transform(self._input_spec), resized=True)
        with self._slots.acquire_all() as slots:
            for slot, bucket in itertools.product(slots, list_buckets(self.max_batch)):
                slot.run_batch([blank_image] * bucket, options, low_latency=True)

    def bind_network(self, batch: Sequence[PreprocessedImage]) -> Launcher:
        return self._slots.resources[0].bind_network(list(map(self._pin_image, batch)))

    def compute_raw_outputs(self, batch: Sequence[PreprocessedImage], min_batch_size: int = 1) -> list[Float32Array]:
        """Pads `batch` to at least `min_batch_size`, which selects the engine's profile and kernels."""
        return self._slots.resources[0].compute_raw_outputs(list(map(self._pin_image, batch)), min_batch_size)

    def close(self) -> None:
        self._owner.close()

    def _pin_image(self, image: PreprocessedImage) -> PreprocessedImage:
        """Copy the pixels of `image` to pinned memory, unless they are already pinned or on the device."""
        if image.pinned_address or isinstance(image.pixels, DeviceImage):
            return image
        return self._copy_to_pinned(image.pixels, image.transform, image.resized)

    def _copy_to_pinned(self, pixels: Pixels, transform: ResizeTransform, resized: bool) -> PreprocessedImage:
        buffer, address = self._pool.allocate_buffer(pixels.nbytes)
        pinned = buffer.reshape(pixels.shape)
        pinned[...] = pixels
        return PreprocessedImage(pinned, transform, resized, address)

"""The pipeline for networks that take and return host arrays."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, cast

import numpy as np

from trtship.bundle import ModelSpec
from trtship.errors import BackendError, ImageError, TrtshipError
from trtship.runtime.imaging.decoding import DecodedImage, allocate_pageable
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.images import Pixels, RgbImage
from trtship.runtime.imaging.preprocessing import Shape, resize_image, trim_letterbox
from trtship.runtime.pipelines.interface import PreprocessedImage, ResourcePool
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import Outcome, PredictOptions
from trtship.types import Float32Array

# Number of calls before the other variant (latency or throughput) is compiled. Shorter jobs do not recover the cost.
_LAZY_COMPILE_THRESHOLD = 48


class HostNetwork(Protocol):
    def bind_input(self, pixels: Pixels) -> Callable[[], list[Float32Array]]:
        """A function that runs the network on an NHWC batch of resized images. It is not thread-safe.

        Its outputs are valid until the next run.
        """


# Takes an input shape and a count. Returns that many networks, which share the cores and may run concurrently.
NetworkCompiler = Callable[[Shape, int], Sequence[HostNetwork]]


class HostPipeline:
    """A single image uses every core, for latency. Concurrent images each use a share, for throughput.

    `shapes` are the rectangular inputs that a letterbox may be trimmed to.
    """

    def __init__(
        self,
        compiler: NetworkCompiler,
        spec: ModelSpec,
        *,
        max_concurrency: int = 1,
        max_batch: int = 1,
        shapes: Sequence[Shape] = (),
    ) -> None:
        self.max_concurrency, self.max_batch = max_concurrency, max_batch
        self._compiler, self._input_spec, self._shapes = compiler, spec.preprocessing, shapes
        full_shape = (spec.preprocessing.height, spec.preprocessing.width)
        self._postprocessors = {shape: Postprocessor(spec, shape) for shape in (full_shape, *shapes)}
        self._network_pools: dict[tuple[Shape, int], ResourcePool[HostNetwork]] = {}
        self._compile_locks = defaultdict[Shape, threading.Lock](threading.Lock)
        self._miss_counts = Counter[Shape]()
        self._compile_networks(full_shape, 1)  # an unsupported graph then fails in `load`

    def allocate_pixels(self, size: int) -> tuple[Pixels, int]:
        return allocate_pageable(size)

    def validate_device_image(self, image: DeviceImage) -> None:
        raise ImageError(
            "bad_input", 'Only the tensorrt backend accepts device arrays. Pass backend="tensorrt", or a NumPy copy.'
        )

    def prepare_image(self, decoded: DecodedImage) -> PreprocessedImage:
        resized = resize_image(cast(RgbImage, decoded.pixels), self._input_spec, decoded.size)
        return PreprocessedImage(*trim_letterbox(*resized, self._shapes))

    def run_batch(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions, *, low_latency: bool = True
    ) -> list[Outcome]:
        pixels = _stack_pixels(batch)
        shape = pixels.shape[1], pixels.shape[2]
        with _translate_errors():
            networks = self._select_networks(shape, low_latency)
            network = networks.acquire()
            try:
                transforms = [image.transform for image in batch]
                return self._postprocessors[shape].process_batch(network.bind_input(pixels)(), transforms, options)
            finally:
                networks.release(network)

    def warm_up(self, options: PredictOptions) -> None:
        for shape in self._postprocessors:
            for count in {1, self.max_concurrency}:
                with _translate_errors(), self._compile_networks(shape, count).acquire_all() as networks:
                    for network in networks:
                        network.bind_input(np.zeros((1, *shape, self._input_spec.channels), np.uint8))()

    def bind_network(self, batch: Sequence[PreprocessedImage]) -> Callable[[], list[Float32Array]]:
        pixels = _stack_pixels(batch)
        return self._compile_networks((pixels.shape[1], pixels.shape[2]), 1).resources[0].bind_input(pixels)

    def compute_raw_outputs(self, batch: Sequence[PreprocessedImage]) -> list[Float32Array]:
        return self.bind_network(batch)()

    def close(self) -> None:
        self._network_pools.clear()
        del self._compiler

    def _select_networks(self, shape: Shape, low_latency: bool) -> ResourcePool[HostNetwork]:
        preferred_count, fallback_count = (1, self.max_concurrency) if low_latency else (self.max_concurrency, 1)
        if networks := self._network_pools.get((shape, preferred_count)):
            return networks
        self._miss_counts[shape] += 1
        # While one thread compiles, the others continue with the existing variant.
        defer = self._miss_counts[shape] <= _LAZY_COMPILE_THRESHOLD or self._compile_locks[shape].locked()
        return (defer and self._network_pools.get((shape, fallback_count))) or self._compile_networks(
            shape, preferred_count
        )

    def _compile_networks(self, shape: Shape, count: int) -> ResourcePool[HostNetwork]:
        with self._compile_locks[shape]:
            if (shape, count) not in self._network_pools:
                self._network_pools[shape, count] = ResourcePool(self._compiler(shape, count))
            return self._network_pools[shape, count]


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise any exception as BackendError. ONNX Runtime's share no base class; OpenVINO's end with their cause."""
    try:
        yield
    except TrtshipError:
        raise
    except Exception as error:
        cause = (str(error).strip().rpartition("\n")[2] or type(error).__name__)[:400].rstrip(".")
        raise BackendError(
            f"Inference failed: {cause}.", remedy="Check the free memory, or use another backend."
        ) from error


def _stack_pixels(batch: Sequence[PreprocessedImage]) -> Pixels:
    arrays = [cast(Pixels, image.pixels) for image in batch]
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)

"""The interface between a model and a backend."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from trtship.runtime.imaging.decoding import DecodedImage
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.results import Outcome, PredictOptions
from trtship.types import Float32Array


@dataclass(slots=True, eq=False)
class PreprocessedImage:
    pixels: Pixels | DeviceImage
    transform: ResizeTransform
    resized: bool = True  # False if `pixels` is the decoded image, which a GPU kernel will resize
    pinned_address: int = 0  # of `pixels`, if it is in pinned memory
    screen_input: "PreprocessedImage | None" = None  # the input of a cascade's classifier

    @property
    def nbytes(self) -> int:
        """The size of `pixels` in host memory, which is 0 for a device array."""
        return getattr(self.pixels, "nbytes", 0)


class Pipeline(Protocol):
    """Every method but `close` is thread-safe, unless its docstring says otherwise."""

    max_batch: int
    max_concurrency: int  # the number of batches that can run at once

    def allocate_pixels(self, size: int) -> tuple[Pixels, int]:
        """The `Allocator` whose buffers `prepare_image` uses without a copy."""

    def validate_device_image(self, image: DeviceImage) -> None:
        """Wait for pending writes to `image`. Raises ImageError if this pipeline cannot read it."""

    def prepare_image(self, decoded: DecodedImage) -> PreprocessedImage:
        """The host's part of preprocessing. The result's size in bytes is bounded, however large the image is."""

    def run_batch(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions, *, low_latency: bool = True
    ) -> list[Outcome]:
        """One outcome for each of 1 to `max_batch` images. `low_latency` means that no other work needs the cores."""

    def warm_up(self, options: PredictOptions) -> None:
        """Compile for every input shape and batch size, which `run_batch` otherwise does on first use."""

    def close(self) -> None: ...


@runtime_checkable
class NetworkPipeline(Pipeline, Protocol):
    """A pipeline of one network, which benchmarks and accuracy checks can run without post-processing."""

    def bind_network(self, batch: Sequence[PreprocessedImage]) -> Callable[[], object]:
        """A function that runs only the network on `batch` and waits for it. For timing; not thread-safe."""

    def compute_raw_outputs(self, batch: Sequence[PreprocessedImage]) -> list[Float32Array]:
        """The documented outputs for `batch`, valid until the next run. For checks; not thread-safe."""


class ResourcePool[Resource]:
    """Resources that each serve one thread at a time. The most recently used is acquired first, for its warm caches."""

    def __init__(self, resources: Iterable[Resource]) -> None:
        self.resources = list(resources)
        self._free = self.resources[::-1]
        self._tokens = queue.SimpleQueue[None]()  # a semaphore; threading.Semaphore is written in Python, and slower
        self._exclusive_lock = threading.Lock()
        for _ in self.resources:
            self._tokens.put(None)

    def acquire(self) -> Resource:
        """Block until a resource is free."""
        self._tokens.get()
        return self._free.pop()

    def release(self, resource: Resource) -> None:
        self._free.append(resource)
        self._tokens.put(None)

    @contextmanager
    def acquire_all(self) -> Iterator[list[Resource]]:
        acquired: list[Resource] = []
        try:
            with self._exclusive_lock:
                acquired.extend(self.acquire() for _ in self.resources)
            yield acquired
        finally:
            while acquired:
                self.release(acquired.pop())

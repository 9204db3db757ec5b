"""An execution slot: preprocessing, a network and post-processing on one stream, with a CUDA graph per batch size."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

from numpy.typing import NDArray

from trtship.bundle import EngineBindings, ModelSpec
from trtship.runtime.cuda.driver import CudaStream, Launcher
from trtship.runtime.cuda.layouts import restore_outputs
from trtship.runtime.cuda.memory import ParameterTable, round_up_to_power_of_two
from trtship.runtime.cuda.preprocessor import CudaPreprocessor
from trtship.runtime.pipelines.interface import PreprocessedImage
from trtship.runtime.postprocess import Postprocessor, get_postprocessor_type
from trtship.runtime.postprocess.interface import DevicePostprocessor
from trtship.runtime.results import Outcome, PredictOptions
from trtship.types import Float32Array


class DeviceNetwork(Protocol):
    def enqueue(self, batch_size: int) -> None:
        """Enqueue the network on the slot's stream."""

    def capture_graph(self, batch_size: int, enqueue: Launcher, owner: ExitStack) -> Launcher:
        """Return a faster equivalent of `enqueue`, which calls `self.enqueue(batch_size)` and has run once."""


# The mapping gives each bound tensor's device pointer, which never changes and has room for the largest batch.
NetworkFactory = Callable[[CudaStream, Mapping[str, int], ExitStack], DeviceNetwork]


def get_bucket(image_count: int, max_batch: int) -> int:
    """The batch size that `image_count` images are padded to: a power of two, or `max_batch`."""
    return min(round_up_to_power_of_two(image_count), max_batch)


def list_buckets(max_batch: int) -> list[int]:
    """Every value of `get_bucket` for `max_batch`, in ascending order."""
    return sorted({get_bucket(count, max_batch) for count in range(1, max_batch + 1)})


class ExecutionSlot:
    """Not thread-safe. Slots hold `capture_lock` to capture a graph, because they share their engine's caches."""

    def __init__(
        self,
        stream: CudaStream,
        spec: ModelSpec,
        bindings: EngineBindings,
        max_batch: int,
        create_network: NetworkFactory,
        capture_lock: threading.Lock,
    ) -> None:
        self._stream, self._spec, self._bindings = stream, spec, bindings
        self._buckets = {count: get_bucket(count, max_batch) for count in range(1, max_batch + 1)}
        self._capture_lock = capture_lock
        self._graph_launchers: dict[int, Launcher] = {}
        self._host_postprocessor = Postprocessor(spec)
        self._device_postprocessor: DevicePostprocessor | None = None
        self._host_outputs: dict[str, NDArray[Any]] = {}
        self._owner = owner = ExitStack()
        try:
            with stream.context:
                self._addresses = addresses = {
                    binding.name: stream.context.allocate_device(max_batch * binding.nbytes, owner)
                    for binding in bindings.tensors
                }
                input_pointer = addresses[bindings.input.name]
                stream.fill_zeros(input_pointer, max_batch * bindings.input.nbytes)  # padding images read these zeros
                self._table = table = ParameterTable(stream, max_batch, owner)
                self._preprocessor = CudaPreprocessor(
                    stream, table, spec.preprocessing, bindings, input_pointer, max_batch, owner
                )
                if create_postprocessor := get_postprocessor_type(spec).get_device_factory():
                    self._device_postprocessor = create_postprocessor(
                        stream, table, spec, bindings, addresses, max_batch, owner
                    )
                else:
                    self._host_outputs = self._allocate_host_outputs(max_batch, owner)
                self._network = create_network(stream, addresses, owner)
        except BaseException:
            self.close()
            raise

    def run_batch(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions, low_latency: bool
    ) -> list[Outcome]:
        count, transforms = len(batch), [image.transform for image in batch]
        bucket = self._buckets[count]
        with self._stream.context:
            while True:
                try:
                    self._preprocessor.upload_batch(batch)
                    if self._device_postprocessor:
                        self._device_postprocessor.configure_batch(transforms, options)
                    if bucket not in self._graph_launchers:
                        self._graph_launchers[bucket] = self._capture_graph(
                            bucket, partial(self._enqueue_batch, bucket)
                        )
                    self._graph_launchers[bucket]()
                finally:  # even after Ctrl-C, no copy may still be reading memory that the next call writes
                    self._stream.synchronize(spin=low_latency)
                if not self._device_postprocessor:
                    return self._host_postprocessor.process_batch(
                        restore_outputs(self._host_outputs, count, self._bindings, self._spec), transforms, options
                    )
                if (outcomes := self._device_postprocessor.collect_results(count)) is not None:
                    return outcomes

    def bind_network(self, batch: Sequence[PreprocessedImage]) -> Launcher:
        bucket, stream = self._buckets[len(batch)], self._stream
        with stream.context:
            self._preprocessor.upload_batch(batch)
            self._enqueue_preprocessing(bucket)
            launch_graph = self._capture_graph(bucket, partial(self._network.enqueue, bucket))

        def run_network() -> None:
            with stream.context:
                launch_graph()
                stream.synchronize()

        return run_network

    def compute_raw_outputs(self, batch: Sequence[PreprocessedImage], min_batch_size: int) -> list[Float32Array]:
        count, bucket = len(batch), self._buckets[max(len(batch), min_batch_size)]
        with self._stream.context, ExitStack() as owner:
            host_outputs = self._allocate_host_outputs(count, owner)
            try:
                self._preprocessor.upload_batch(batch)
                self._enqueue_preprocessing(bucket)
                self._network.enqueue(bucket)
                self._download_outputs(host_outputs, count)
            finally:
                self._stream.synchronize()
            return [output.copy() for output in restore_outputs(host_outputs, count, self._bindings, self._spec)]

    def close(self) -> None:
        with self._stream.context:
            self._graph_launchers.clear()
            self._owner.close()

    def _allocate_host_outputs(self, count: int, owner: ExitStack) -> dict[str, NDArray[Any]]:
        allocate = self._stream.context.allocate_pinned_array
        return {
            binding.name: allocate((count, *binding.memory_shape), binding.dtype, owner)
            for binding in self._bindings.tensors[1:]
        }

    def _download_outputs(self, host_outputs: Mapping[str, NDArray[Any]], count: int) -> None:
        for name, array in host_outputs.items():
            self._stream.copy_to_host(array[:count], self._addresses[name])

    def _capture_graph(self, bucket: int, enqueue: Launcher) -> Launcher:
        with self._capture_lock:
            enqueue()  # neither loading kernels nor TensorRT's set-up for a new shape can be captured
            self._stream.synchronize()
            return self._network.capture_graph(bucket, enqueue, self._owner)

    def _enqueue_preprocessing(self, bucket: int) -> None:
        self._table.upload_parameters()
        self._preprocessor.enqueue_kernels(bucket)

    def _enqueue_batch(self, bucket: int) -> None:
        self._enqueue_preprocessing(bucket)
        self._network.enqueue(bucket)
        if self._device_postprocessor:
            self._device_postprocessor.enqueue_kernels(bucket)
        self._download_outputs(self._host_outputs, bucket)

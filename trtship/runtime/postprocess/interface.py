"""The runtime's task interface: everything in the runtime that depends on a model's task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import ClassVar, Protocol

from trtship.bundle import EngineBindings, GridHead, ModelSpec
from trtship.runtime.cuda.driver import CudaStream
from trtship.runtime.cuda.memory import ParameterTable
from trtship.runtime.imaging.preprocessing import ResizeTransform, Shape
from trtship.runtime.results import Outcome, PredictOptions, Result
from trtship.types import Float32Array

Alignment = list[tuple[Float32Array, Float32Array]]  # pairs of expected and actual values, compared elementwise


class DevicePostprocessor(Protocol):
    """Post-processing kernels that follow the network in an execution slot's CUDA graph."""

    def configure_batch(self, transforms: Sequence[ResizeTransform], options: PredictOptions) -> None:
        """Write the next batch's kernel parameters to the slot's parameter table."""

    def enqueue_kernels(self, batch_size: int) -> None:
        """Launch the kernels. `batch_size` may exceed the number of images that were configured."""

    def collect_results(self, image_count: int) -> list[Outcome] | None:
        """The outcomes of a synchronized batch, or None if the batch must be configured and run again."""


# The mapping gives each bound tensor's device pointer, the integer is `max_batch`, and the stack owns any allocations.
DevicePostprocessorFactory = Callable[
    [CudaStream, ParameterTable, ModelSpec, EngineBindings, Mapping[str, int], int, ExitStack], DevicePostprocessor
]


class TaskPostprocessor(ABC):
    """A task sets `result_type` and implements `process_batch`. The static methods have defaults."""

    result_type: ClassVar[type[Result]]

    def __init__(self, spec: ModelSpec, input_shape: Shape | None) -> None:
        """`input_shape` is the height and width of a trimmed letterbox, or None for the input shape in `spec`."""
        self._labels = spec.labels

    @abstractmethod
    def process_batch(
        self, outputs: Sequence[Float32Array], transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Outcome]:
        """One outcome for each of `transforms`. It must be thread-safe, and must copy what it keeps of `outputs`."""

    @staticmethod
    def get_device_factory() -> DevicePostprocessorFactory | None:
        """The GPU counterpart of `process_batch`. With None, the raw outputs are downloaded to the host."""
        return None

    @staticmethod
    def get_grid_head(spec: ModelSpec) -> GridHead | None:
        """The head of `spec` if each output is a feature map, whose height and width scale with the input's."""
        return None

    @staticmethod
    def split_outputs(outputs: Sequence[Float32Array], spec: ModelSpec) -> Sequence[Float32Array]:
        """Split `outputs` into arrays of values of similar magnitude, which parity checks compare separately."""
        return outputs

    @staticmethod
    def align_outputs(
        expected: Sequence[Float32Array], actual: Sequence[Float32Array], spec: ModelSpec
    ) -> list[Alignment]:
        """The valid ways to pair two networks' values for one image. Parity checks take the one with the least error.

        The arguments are the finite, flattened results of `split_outputs`, or the same sample of the values of both.
        """
        return [list(zip(expected, actual, strict=True))]

    @staticmethod
    def get_min_output_norm(spec: ModelSpec) -> float:
        """The lower bound on the L2 norm by which parity checks divide an output's error."""
        return 1e-6

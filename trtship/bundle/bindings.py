"""An engine's input and output tensors, and how they map to those of the bundle's documented graphs."""

import math
from enum import StrEnum
from typing import Literal, Self

import numpy as np

from trtship.bundle.input_spec import INPUT_NAME
from trtship.bundle.model_spec import ModelSpec
from trtship.bundle.schema import Record

HWC8_ALIGNMENT = 8


class TensorFormat(StrEnum):
    """The memory layout of a tensor. The member names match TensorRT's `TensorFormat`."""

    LINEAR = "linear"  # row-major
    HWC8 = "hwc8"  # the shape is (channels, height, width), and the memory order is (height, width, channels)


class Binding(Record, frozen=True):
    """One input or output tensor of an engine."""

    name: str
    dtype: Literal["float16", "float32"]
    shape: tuple[int, ...]  # without the batch axis
    format: TensorFormat = TensorFormat.LINEAR
    padding_channels: int = 0  # unused trailing channels that pad an HWC8 tensor to a multiple of 8

    def __post_init__(self) -> None:
        if self.format == TensorFormat.HWC8 and (len(self.shape) != 3 or self.shape[0] % HWC8_ALIGNMENT):
            raise ValueError(f"the hwc8 binding {self.name!r} has shape {self.shape}; expected (8n, height, width)")

    @property
    def memory_shape(self) -> tuple[int, ...]:
        """The shape of one image's tensor as a row-major array."""
        return (*self.shape[1:], self.shape[0]) if self.format == TensorFormat.HWC8 else self.shape

    @property
    def nbytes(self) -> int:
        """The size of one image's tensor in bytes."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class EngineBindings(Record, frozen=True):
    """The input and output tensors of an engine or a graph."""

    input: Binding
    # For each documented output, the tensors that store it. Multiple tensors store consecutive channel ranges.
    outputs: dict[str, tuple[Binding, ...]]
    # The block size n: each n x n pixel block is one input position, with channels ordered (row, column, channel).
    space_to_depth: int = 1

    @classmethod
    def from_model_spec(cls, spec: ModelSpec) -> Self:
        """Return the bindings of a documented graph: float32 and row-major."""
        outputs = {name: (Binding(name, "float32", shape),) for name, shape in spec.outputs.items()}
        return cls(Binding(INPUT_NAME, "float32", spec.input_shape), dict(outputs))

    @property
    def tensors(self) -> list[Binding]:
        """The input, then every output in order."""
        return [self.input, *(binding for bindings in self.outputs.values() for binding in bindings)]

"""The interface of a head: a network's task, and the names and shapes of its outputs."""

from abc import abstractmethod
from enum import StrEnum
from typing import ClassVar

from trtship.bundle.input_spec import InputSpec
from trtship.bundle.schema import Record

OutputShapes = dict[str, tuple[int, ...]]


class Task(StrEnum):
    CLASSIFY = "classify"
    MULTI_LABEL = "multi-label"  # a classifier whose classes are not mutually exclusive
    DETECT = "detect"
    RAW = "raw"  # the outputs are returned without post-processing


class BaseHead(Record, frozen=True, tag_field="kind"):
    """The base class of heads. A subclass sets `task` and a JSON tag, and implements `get_output_shapes`."""

    task: ClassVar[Task]

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @abstractmethod
    def get_output_shapes(self, input_spec: InputSpec, class_count: int) -> OutputShapes:
        """Return the name of each output in order, with its shape without the batch axis."""

"""The heads of classifiers. Each has one output, shaped (batch, classes)."""

from typing import ClassVar

from trtship.bundle.heads.base import BaseHead, OutputShapes, Task
from trtship.bundle.input_spec import InputSpec


class ClassifierHead(BaseHead, frozen=True):
    """Mutually exclusive classes. A manifest stores this head as null."""

    task: ClassVar[Task] = Task.CLASSIFY

    def get_output_shapes(self, input_spec: InputSpec, class_count: int) -> OutputShapes:
        return {"scores": (class_count,)}


class MultiLabelHead(ClassifierHead, frozen=True, tag="multi-label"):
    """An independent sigmoid for each class."""

    task: ClassVar[Task] = Task.MULTI_LABEL

"""The head of a network whose outputs the runtime does not interpret."""

from typing import ClassVar

from trtship.bundle.heads.base import BaseHead, OutputShapes, Task
from trtship.bundle.input_spec import InputSpec


class RawHead(BaseHead, frozen=True, tag="raw"):
    task: ClassVar[Task] = Task.RAW

    shapes: tuple[tuple[int, ...], ...]  # without the batch axis

    def get_output_shapes(self, input_spec: InputSpec, class_count: int) -> OutputShapes:
        return {f"output{index}": shape for index, shape in enumerate(self.shapes)}

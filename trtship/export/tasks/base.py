"""The interface that each task implements for export."""

from abc import ABC, abstractmethod
from typing import ClassVar

from trtship.bundle import InputSpec, ModelSpec, Task
from trtship.export.labels import ClassLabels
from trtship.export.options import ExportOptions
from trtship.export.sources.loaded_model import LoadedModel


class TaskExporter(ABC):
    """Builds the `ModelSpec` of a model for one task.

    Attributes:
        default_input_spec: The preprocessing for a model whose source specifies none.
    """

    default_input_spec: ClassVar[InputSpec]

    @abstractmethod
    def create_model_spec(
        self, model: LoadedModel, input_spec: InputSpec, labels: ClassLabels | None, options: ExportOptions
    ) -> ModelSpec:
        """Build the spec from the outputs of `model`. Raises ExportError if they do not match the task or `labels`."""

    def check_task_override(self, requested_task: Task) -> None:  # noqa: B027
        """Raise ExportError if a model whose source declares this task cannot be exported as `requested_task`."""

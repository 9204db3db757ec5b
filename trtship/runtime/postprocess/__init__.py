"""From a network's raw outputs to results, in NumPy. Each task has one module and one entry in `_TASKS`."""

from collections.abc import Sequence

from trtship.bundle import ModelSpec, Task
from trtship.errors import NonFiniteError
from trtship.runtime.imaging.preprocessing import ResizeTransform, Shape
from trtship.runtime.postprocess.classification import ClassificationPostprocessor
from trtship.runtime.postprocess.detection import DetectionPostprocessor
from trtship.runtime.postprocess.interface import TaskPostprocessor
from trtship.runtime.postprocess.multi_label import MultiLabelPostprocessor
from trtship.runtime.postprocess.raw import RawPostprocessor
from trtship.runtime.results import Outcome, PredictOptions, Result
from trtship.types import Float32Array

_TASKS: dict[Task, type[TaskPostprocessor]] = {
    Task.CLASSIFY: ClassificationPostprocessor,
    Task.MULTI_LABEL: MultiLabelPostprocessor,
    Task.DETECT: DetectionPostprocessor,
    Task.RAW: RawPostprocessor,
}


def get_postprocessor_type(spec: ModelSpec) -> type[TaskPostprocessor]:
    """The class that implements the runtime's task interface for `spec.task`."""
    return _TASKS[spec.task]


class Postprocessor:
    """Post-processes the outputs of a model of any task.

    `input_shape` is the height and width of a trimmed letterbox, or None for the input shape in `spec`.
    """

    def __init__(self, spec: ModelSpec, input_shape: Shape | None = None) -> None:
        self._process_batch = get_postprocessor_type(spec)(spec, input_shape).process_batch

    def process_batch(
        self, outputs: Sequence[Float32Array], transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Outcome]:
        """One outcome for each of `transforms`. `outputs` have a batch axis, and no result refers to their memory."""
        return self._process_batch(outputs, transforms, options)

    def __call__(self, outputs: Sequence[Float32Array], transform: ResizeTransform, options: PredictOptions) -> Result:
        """The result for one image, whose `outputs` have no batch axis. Raises NonFiniteError."""
        (outcome,) = self._process_batch([output[None] for output in outputs], [transform], options)
        if isinstance(outcome, NonFiniteError):
            raise outcome
        return outcome

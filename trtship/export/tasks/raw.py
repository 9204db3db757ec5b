"""Export of models whose outputs are returned without post-processing."""

from trtship.bundle import InputSpec, ModelSpec, RawHead, Resize
from trtship.export.labels import ClassLabels
from trtship.export.options import ExportOptions
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.tasks.base import TaskExporter
from trtship.export.tasks.outputs import compute_raw_outputs


class RawExporter(TaskExporter):
    default_input_spec = InputSpec(Resize.SQUASH, 224, 224)

    def create_model_spec(
        self, model: LoadedModel, input_spec: InputSpec, labels: ClassLabels | None, options: ExportOptions
    ) -> ModelSpec:
        shapes = tuple(output.shape[1:] for output in compute_raw_outputs(model.module, input_spec))
        return ModelSpec(labels.names if labels else (), input_spec, RawHead(shapes))

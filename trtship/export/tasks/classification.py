"""Export of single-label classifiers."""

from trtship.bundle import InputSpec, ModelSpec, Resize
from trtship.errors import ExportError
from trtship.export.labels import ClassLabels
from trtship.export.options import ExportOptions
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.tasks.base import TaskExporter
from trtship.export.tasks.outputs import are_outputs_probabilities, compute_single_output, is_softmax_output


class ClassificationExporter(TaskExporter):
    default_input_spec = InputSpec(Resize.CROP, 224, 256)

    def create_model_spec(
        self, model: LoadedModel, input_spec: InputSpec, labels: ClassLabels | None, options: ExportOptions
    ) -> ModelSpec:
        scores = compute_single_output(model.module, input_spec, rank=2)
        class_count = scores.shape[1]
        if class_count == 1:
            raise ExportError(
                "The model outputs a single score, whose softmax is always 1.",
                remedy="Pass --task multi-label to apply a sigmoid instead, or --task raw.",
            )
        labels = labels or ClassLabels.from_class_count(class_count)
        labels.check_count(class_count)
        has_softmax = are_outputs_probabilities(model.module, input_spec) and is_softmax_output(scores)
        return ModelSpec(labels.names, input_spec, None, has_softmax, labels.synsets)

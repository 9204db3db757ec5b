"""Export of multi-label classifiers, which have an independent sigmoid for each class."""

from trtship.bundle import InputSpec, ModelSpec, MultiLabelHead
from trtship.export.labels import ClassLabels
from trtship.export.options import ExportOptions
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.tasks.base import TaskExporter
from trtship.export.tasks.classification import ClassificationExporter
from trtship.export.tasks.outputs import are_outputs_probabilities, compute_single_output


class MultiLabelExporter(TaskExporter):
    default_input_spec = ClassificationExporter.default_input_spec

    def create_model_spec(
        self, model: LoadedModel, input_spec: InputSpec, labels: ClassLabels | None, options: ExportOptions
    ) -> ModelSpec:
        class_count = compute_single_output(model.module, input_spec, rank=2).shape[1]
        labels = labels or ClassLabels.from_class_count(class_count)
        labels.check_count(class_count)
        has_sigmoid = are_outputs_probabilities(model.module, input_spec)
        return ModelSpec(labels.names, input_spec, MultiLabelHead(), has_sigmoid, labels.synsets)

"""Inferring a `ModelSpec` from the source's metadata, the export options and the model's outputs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from trtship.bundle import InputSpec, ModelSpec, Task
from trtship.errors import parse_choice
from trtship.export.labels import read_labels
from trtship.export.options import ExportOptions
from trtship.export.preprocessing.normalization import create_unknown_normalization_error, warn_if_normalized_twice
from trtship.export.preprocessing.resolution import resolve_input_settings
from trtship.export.preprocessing.settings import InputSettings
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.tasks.outputs import (
    are_outputs_probabilities,
    compute_sample_outputs,
    format_output_shapes,
    is_softmax_output,
)
from trtship.export.tasks.registry import TASK_EXPORTERS

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SpecBuilder:
    """Builds the specs of one model and task, for the user's options or for variants of them."""

    model: LoadedModel
    options: ExportOptions
    task: Task

    def resolve_settings(self, options: ExportOptions) -> InputSettings:
        return resolve_input_settings(self.model, options, TASK_EXPORTERS[self.task].default_input_spec)

    def create_spec(self, input_spec: InputSpec) -> ModelSpec:
        """Raises ExportError if the model's outputs do not match the task or the labels."""
        labels = self.model.labels if self.options.labels is None else read_labels(self.options.labels)
        return TASK_EXPORTERS[self.task].create_model_spec(self.model, input_spec, labels, self.options)


# Takes settings whose normalization is unknown, and returns them with a normalization, or raises ExportError.
NormalizationSelector = Callable[[SpecBuilder, InputSettings], InputSettings]


def infer_model_spec(
    model: LoadedModel, options: ExportOptions, select_normalization: NormalizationSelector | None = None
) -> ModelSpec:
    """Return the spec of `model`. Each setting comes from `options`, then the source, then the task's default.

    The normalization has no default. If neither `options` nor the source has one, `select_normalization` is called.

    Raises:
        ExportError: The normalization is unknown, or the model's outputs do not match the task or the labels.
    """
    builder = SpecBuilder(model, options, _resolve_task(model, options))
    settings = builder.resolve_settings(options)
    if settings.normalization_origin:
        warn_if_normalized_twice(model, settings.input_spec)
    elif select_normalization:
        settings = select_normalization(builder, settings)
    else:
        raise create_unknown_normalization_error(model, settings.input_spec)
    spec = builder.create_spec(settings.input_spec)
    log.info("%s", settings.apply_head_conventions(spec.preprocessing).format_summary())
    return spec


def _resolve_task(model: LoadedModel, options: ExportOptions) -> Task:
    source_task = model.head.task if model.head else model.task
    if not options.task:
        return source_task or _infer_task(model, options)
    requested_task = parse_choice(Task, options.task)
    if source_task:
        TASK_EXPORTERS[source_task].check_task_override(requested_task)
    return requested_task


def _infer_task(model: LoadedModel, options: ExportOptions) -> Task:
    """Infer the task from the shapes and the value range of the model's outputs."""
    input_spec = SpecBuilder(model, options, Task.CLASSIFY).resolve_settings(options).input_spec
    outputs = compute_sample_outputs(model.module, input_spec)
    if len(outputs) == 1 and outputs[0].ndim == 2:
        if is_softmax_output(outputs[0]) or not are_outputs_probabilities(model.module, input_spec):
            return Task.CLASSIFY
        log.info("The model ends in a sigmoid, so its task is set to multi-label. To override, pass --task classify.")
        return Task.MULTI_LABEL
    if options.labels is not None:  # labels imply classes, so report the wrong shape instead of exporting raw tensors
        return Task.CLASSIFY
    log.warning(
        "The model returns %s, which matches no supported head, so results will be raw tensors. If the output holds "
        "decoded boxes, pass --task detect.",
        format_output_shapes(outputs),
    )
    return Task.RAW

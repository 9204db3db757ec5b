"""Export of detectors, with either a raw YOLO head or an output of decoded boxes."""

import logging

from msgspec.structs import replace

from trtship.bundle import InputSpec, ModelSpec, Resize, Task
from trtship.bundle.heads.detection import BoxFormat
from trtship.bundle.input_spec import ChannelOrder, PadAlign
from trtship.errors import ExportError
from trtship.export.heads.box_evidence import SampleOutputs
from trtship.export.heads.decoded_boxes import infer_decoded_box_head
from trtship.export.labels import ClassLabels
from trtship.export.module_outputs import run_batch
from trtship.export.options import ExportOptions, Normalization
from trtship.export.preprocessing.metadata import read_channel_order
from trtship.export.sources.loaded_model import DEFAULT_YOLO_SIZE, LoadedModel
from trtship.export.sources.yolo_modules import is_yolov5_like
from trtship.export.tasks.base import TaskExporter
from trtship.export.tasks.outputs import compute_single_output

log = logging.getLogger(__name__)


class DetectionExporter(TaskExporter):
    default_input_spec = InputSpec.for_yolo(DEFAULT_YOLO_SIZE)

    def create_model_spec(
        self, model: LoadedModel, input_spec: InputSpec, labels: ClassLabels | None, options: ExportOptions
    ) -> ModelSpec:
        if input_spec.resize == Resize.CROP:
            raise ExportError(
                "resize=crop discards the image's borders, so it is not valid for a detector.",
                remedy="Pass --resize letterbox or --resize squash.",
            )
        if model.head:
            assert labels and model.labels
            _check_stride(input_spec, max(model.head.strides))
            labels.check_count(len(model.labels.names))
            return ModelSpec(labels.names, input_spec, model.head)
        shape = compute_single_output(model.module, input_spec, rank=3).shape[1:]
        if labels is None:
            raise ExportError(
                "The class names are required to infer the layout of a detector's output.", remedy="Pass --labels FILE."
            )
        samples = SampleOutputs(lambda batch: run_batch(model.module, batch)[0].reshape(-1, *shape), input_spec)
        family_format = BoxFormat.CXCYWH if any(map(is_yolov5_like, model.module.modules())) else None
        head = infer_decoded_box_head(samples, labels.names, options, model.metadata, family_format)
        if head.box_format is BoxFormat.YOLOX:
            input_spec = _apply_yolox_defaults(input_spec, model, options)
        return ModelSpec(labels.names, input_spec, head)

    def check_task_override(self, requested_task: Task) -> None:
        if requested_task not in (Task.DETECT, Task.RAW):
            raise ExportError(
                f"The model is a YOLO detector, so task must be detect or raw, got {requested_task}.",
                remedy="Omit --task.",
            )


def _apply_yolox_defaults(input_spec: InputSpec, model: LoadedModel, options: ExportOptions) -> InputSpec:
    """A YOLOX model that takes values from 0 to 255 was trained on BGR images at the top left of the letterbox."""
    if (input_spec.mean, input_spec.std) != Normalization.NONE.get_mean_std(3):
        return input_spec
    yolox_spec = input_spec
    if not (options.channel_order or read_channel_order(model.metadata)):
        yolox_spec = replace(yolox_spec, channel_order=ChannelOrder.BGR)
    if not options.pad_align and input_spec.resize == Resize.LETTERBOX:
        yolox_spec = replace(yolox_spec, pad_align=PadAlign.TOP_LEFT)
    if yolox_spec != input_spec:
        log.info(
            "The model is a YOLOX, so the defaults are replaced by its own: channel order %s, padding %s. To override, "
            "pass --channel-order and --pad-align.",
            yolox_spec.channel_order,
            yolox_spec.pad_align,
        )
    return yolox_spec


def _check_stride(input_spec: InputSpec, stride: int) -> None:
    if input_spec.height % stride or input_spec.width % stride:
        raise ExportError(
            f"size must be a multiple of the model's largest stride, got {input_spec.height}x{input_spec.width}.",
            remedy=f"Pass a --size that is a multiple of {stride}.",
        )

"""Preparing the PyTorch modules of YOLOv5, its forks and the user's installed Ultralytics package for export."""

import dataclasses
import importlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn

from trtship.bundle import DflHead, InputSpec, Resize, Task
from trtship.bundle.input_spec import to_height_width, to_image_size
from trtship.errors import ExportError, OptionError
from trtship.export.labels import ClassLabels
from trtship.export.options import Normalization, parse_image_size
from trtship.export.sources.loaded_model import DEFAULT_YOLO_SIZE, YOLO_ORIGIN, LoadedModel
from trtship.models.yolov5 import Detect, Yolov5

_DEFAULT_CLASSIFIER_SIZE = 224
_DETECTOR_INPUT_SPEC = InputSpec.for_yolo(DEFAULT_YOLO_SIZE)


def prepare_yolo_module(module: nn.Module) -> LoadedModel | None:
    """Prepare a YOLO `module` for export in place, with its labels and head. Return None for any other module."""
    if isinstance(module, Yolov5) and isinstance(module.model[-1], Detect):
        labels = parse_yolo_names(module.names)
        model = LoadedModel(module.prepare_for_inference(), _DETECTOR_INPUT_SPEC, labels, module.head)
    elif _has_base_class_in(module, "ultralytics.nn.tasks"):
        model = _prepare_ultralytics_module(module)
    elif is_yolov5_like(module):
        model = _prepare_yolov5_fork(module)
    elif _is_yolov5_classifier(module):
        model = _prepare_yolov5_classifier(module)
    else:
        return None
    return dataclasses.replace(model, preprocessing_origin=YOLO_ORIGIN)


def apply_training_size(model: LoadedModel, checkpoint: object) -> LoadedModel:
    """Set the input size of a YOLO `model` to the `imgsz` in the training arguments of `checkpoint`, if present."""
    arguments = checkpoint.get("opt") or checkpoint.get("train_args") if isinstance(checkpoint, Mapping) else None
    if not ((model.head or model.task) and model.preprocessing and isinstance(arguments, Mapping)):
        return model
    try:
        sides = to_height_width(parse_image_size(arguments.get("imgsz", ())))
    except OptionError:
        return model
    stride = max(model.head.strides) if model.head else 1
    size = to_image_size(*(math.ceil(side / stride) * stride for side in sides))  # as YOLO training rounds imgsz up
    preprocessing = structs.replace(model.preprocessing, size=size, resize_to=size)
    return dataclasses.replace(model, preprocessing=preprocessing, size_origin="from the checkpoint's imgsz")


def import_ultralytics_class(qualified_name: str, checkpoint_path: Path) -> type[nn.Module] | None:
    """Import an Ultralytics model or layer class that a checkpoint references. Return None for any other name."""
    module_name, _, class_name = qualified_name.rpartition(".")
    if not f"{module_name}.".startswith(("ultralytics.nn.tasks.", "ultralytics.nn.modules.")):
        return None
    # Disable Ultralytics' telemetry and its automatic package installation.
    os.environ.setdefault("YOLO_OFFLINE", "1")
    os.environ.setdefault("YOLO_AUTOINSTALL", "false")
    try:
        layer_class = getattr(importlib.import_module(module_name), class_name, None)
    except ImportError as error:
        raise ExportError(
            f"{checkpoint_path} is an Ultralytics checkpoint, which requires the ultralytics package ({error}).",
            remedy="Install it (its licence is AGPL), or run `yolo export format=onnx` where it is installed and "
            "convert the .onnx file.",
        ) from None
    if not (isinstance(layer_class, type) and issubclass(layer_class, nn.Module)):
        raise ExportError(
            f"{checkpoint_path} references {qualified_name}, which is not a layer class of the installed Ultralytics.",
            remedy="Install the Ultralytics version that trained the model.",
        )
    return layer_class


def unwrap_ultralytics_model(module: nn.Module) -> nn.Module:
    """Return the network inside an `ultralytics.YOLO` object, whose `forward` takes files, or else `module` itself."""
    return module.get_submodule("model") if _has_base_class_in(module, "ultralytics.engine.model") else module


def is_yolov5_like(module: nn.Module) -> bool:
    """Whether `module` has YOLOv5's structure: class `names`, and a Sequential `model` that ends in `anchors`."""
    layers = getattr(module, "model", None)
    return isinstance(layers, nn.Sequential) and hasattr(module, "names") and hasattr(layers[-1], "anchors")


def create_classifier_input_spec(normalization: Normalization) -> InputSpec:
    """Return the preprocessing of YOLO classifiers, which is the largest square centre crop.

    YOLOv5's classifiers are trained with ImageNet's normalization, and Ultralytics' with values from 0 to 1.
    """
    mean, std = normalization.get_mean_std(3)
    return InputSpec(Resize.CROP, _DEFAULT_CLASSIFIER_SIZE, _DEFAULT_CLASSIFIER_SIZE, mean=mean, std=std)


def parse_yolo_names(names: Sequence[str] | Mapping[int, str]) -> ClassLabels:
    return ClassLabels(tuple(str(names[index]) for index in range(len(names))))


class _FirstOutputWrapper(nn.Module):
    """Returns only the first output of `model`. A YOLO model also returns the tensors that its loss needs."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        output = self.model(x)
        return output if isinstance(output, Tensor) else output[0]


class _RawDflHead(nn.Module):
    """An Ultralytics Detect layer without box decoding. Ultralytics reads `f` (input layers) and `i` (layer index)."""

    def __init__(self, detect: Any) -> None:
        super().__init__()
        self.cv2, self.cv3, self.f, self.i = detect.cv2, detect.cv3, detect.f, detect.i

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, ...]:
        return tuple(
            torch.cat([box_branch(features), class_branch(features)], 1)
            for box_branch, class_branch, features in zip(self.cv2, self.cv3, levels, strict=True)
        )


def _has_base_class_in(module: nn.Module, python_module_name: str) -> bool:
    return any(base_class.__module__ == python_module_name for base_class in type(module).__mro__)


def _is_yolov5_classifier(module: nn.Module) -> bool:
    layers = getattr(module, "model", None)
    has_classify_head = isinstance(layers, nn.Sequential) and type(layers[-1]).__name__ == "Classify"
    return has_classify_head and type(module).__name__ == "ClassificationModel"


def _prepare_yolov5_classifier(module: Any) -> LoadedModel:
    labels = parse_yolo_names(module.names) if hasattr(module, "names") else None
    return LoadedModel(module, create_classifier_input_spec(Normalization.IMAGENET), labels, task=Task.CLASSIFY)


def _prepare_yolov5_fork(module: Any) -> LoadedModel:
    """Keep the fork's box decoding in the graph, because it may differ from YOLOv5's."""
    labels = parse_yolo_names(module.names)
    return LoadedModel(_FirstOutputWrapper(module).eval(), _DETECTOR_INPUT_SPEC, labels, task=Task.DETECT)


def _prepare_ultralytics_module(module: Any) -> LoadedModel:
    head_layer, labels = module.model[-1], parse_yolo_names(module.names)
    head_class_name = type(head_layer).__name__
    if head_class_name == "Classify":
        input_spec = create_classifier_input_spec(Normalization.UNIT)
        return LoadedModel(_FirstOutputWrapper(module).eval(), input_spec, labels, task=Task.CLASSIFY)
    if head_class_name != "Detect" or head_layer.reg_max == 1 or hasattr(head_layer, "one2one_cv2"):
        raise ExportError(
            f"The Ultralytics model has an unsupported {head_class_name} head; expected Classify, or YOLOv8's Detect "
            "(with DFL, and without a one-to-one branch).",
            remedy="To get raw tensors, convert the file that `yolo export format=onnx` writes.",
        )
    module.fuse(verbose=False)
    module.model[-1] = _RawDflHead(head_layer)
    head = DflHead(tuple(round(stride) for stride in head_layer.stride.tolist()), head_layer.reg_max)
    return LoadedModel(module.eval(), _DETECTOR_INPUT_SPEC, labels, head)

"""The registry of trainable architectures."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from trtship.bundle import InputSpec, Interpolation, Resize, Task
from trtship.bundle.input_spec import IMAGENET_MEAN, IMAGENET_STD, ImageSize
from trtship.errors import OptionError
from trtship.models import classifiers, detectors
from trtship.models.classifiers import WeightMapping


def create_centre_crop_spec(size: int) -> InputSpec:
    """Return ImageNet's evaluation preprocessing, whose crop fraction is 224/256."""
    return InputSpec(Resize.CROP, size, size * 256 // 224, Interpolation.BILINEAR)


def _create_imagenet_letterbox_spec(size: int) -> InputSpec:
    return InputSpec(Resize.LETTERBOX, size, size, mean=IMAGENET_MEAN, std=IMAGENET_STD)


@dataclass(frozen=True)
class Architecture:
    task: Task
    build: Callable[[Sequence[str], ImageSize], nn.Module]  # takes the labels and input size; weights are random
    download_weights: Callable[[], WeightMapping] | None  # None if there are no ImageNet weights
    input_spec_factory: Callable[[int], InputSpec] = create_centre_crop_spec
    default_size: int = 224
    min_size: int = 32
    size_multiple: int = 1

    def create_input_spec(self, size: int | None = None) -> InputSpec:
        """Return the input spec for `size`, or for `default_size`. Raises OptionError for an unsupported size."""
        size = self.default_size if size is None else size
        if size < self.min_size:
            raise OptionError(f"--size must be at least {self.min_size} for this architecture, got {size}.")
        if size % self.size_multiple:
            raise OptionError(f"--size must be a multiple of {self.size_multiple} for this architecture, got {size}.")
        return self.input_spec_factory(size)


def _define_timm_classifier(model_name: str, weights_name: str) -> Architecture:
    return Architecture(
        Task.CLASSIFY,
        lambda labels, _: classifiers.build_timm_model(model_name, len(labels)),
        partial(classifiers.download_timm_weights, weights_name),
    )


def _define_torchvision_classifier(model_name: str, **options: Any) -> Architecture:
    return Architecture(
        Task.CLASSIFY,
        lambda labels, _: classifiers.build_torchvision_model(model_name, len(labels), **options),
        partial(classifiers.download_torchvision_weights, model_name),
        min_size=64,
    )


_define_detector = partial(Architecture, Task.DETECT, default_size=320, min_size=64, size_multiple=detectors.MAX_STRIDE)


def _define_csp_detector(stem_channels: int) -> Architecture:
    return _define_detector(
        lambda labels, _: detectors.build_csp_yolov5(labels, stem_channels), None, InputSpec.for_yolo
    )


ARCHITECTURES = {
    "se-resnet50": _define_timm_classifier("seresnet50", "resnet50.a1_in1k"),
    **{name: _define_timm_classifier(name, f"{name}.a1_in1k") for name in ("resnet18", "resnet34", "resnet50")},
    "mobilenet": _define_timm_classifier("mobilenetv3_large_100", "mobilenetv3_large_100.ra_in1k"),
    "alexnet": _define_torchvision_classifier("alexnet"),
    # GoogLeNet's ImageNet weights were trained with transform_input=True.
    "googlenet": _define_torchvision_classifier("googlenet", aux_logits=False, transform_input=True, init_weights=True),
    "vgg16": _define_torchvision_classifier("vgg16"),
    "swin-yolov5": _define_detector(
        detectors.build_swin_yolov5,
        partial(classifiers.download_timm_weights, detectors.SWIN_MODEL_NAME),
        _create_imagenet_letterbox_spec,
    ),
    "yolov5n": _define_csp_detector(16),
    "yolov5s": _define_csp_detector(32),
}


def get_architecture(name: str) -> Architecture:
    """Look up `name` in `ARCHITECTURES`. Raises OptionError if it is unknown."""
    if name not in ARCHITECTURES:
        raise OptionError(f"Unknown architecture {name!r}.", remedy=f"Use one of: {', '.join(ARCHITECTURES)}.")
    return ARCHITECTURES[name]

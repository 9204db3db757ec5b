"""`timm/NAME` as a model source. timm is slow to import, so it is imported on first use."""

import math
from functools import partial
from typing import Any

from torch import nn

from trtship.bundle import InputSpec, Interpolation, Resize, Task
from trtship.bundle.input_spec import to_image_size
from trtship.errors import ExportError, parse_choice
from trtship.export.labels import ClassLabels
from trtship.export.sources.hubs import (
    create_unknown_model_error,
    create_with_weights,
    download_pretrained_model,
    get_imagenet_labels,
    parse_hub,
)
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import LoadedModel


def can_load(request: ModelLoadRequest) -> bool:
    return parse_hub(request.name) == "timm"


def load_model(request: ModelLoadRequest) -> LoadedModel:
    import timm

    name = request.name.removeprefix("timm/")
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # the architecture exists, but the pretrained tag does not
        config = None
    if config is None:
        raise create_unknown_model_error("timm", name, [*timm.list_models(), *timm.list_pretrained()])
    size_options: dict[str, Any] = {"img_size": request.size} if request.size and config.fixed_input_size else {}
    create_module = partial(timm.create_model, name, **size_options)
    if request.weights_path:
        module = create_with_weights(create_module, request.weights_path, allow_no_classifier=True)
    else:
        module = download_pretrained_model(request.name, partial(create_module, pretrained=True))
    return prepare_timm_module(module)


def is_timm_module(module: nn.Module) -> bool:
    return hasattr(module, "pretrained_cfg")


def prepare_timm_module(module: nn.Module) -> LoadedModel:
    """Put `module` in float32 eval mode on the CPU, with the preprocessing and labels of its `pretrained_cfg`."""
    class_count = _count_classes(module)
    labels, task = (_read_labels(module, class_count), None) if class_count else (None, Task.RAW)
    return LoadedModel(module.cpu().float().eval(), _read_input_spec(module), labels, task=task)


def _count_classes(module: Any) -> int:
    """Return 0 for a feature extractor. `num_classes` is stale if the classifier was replaced by assignment."""
    try:
        classifier = module.get_classifier()
    except AttributeError:  # `features_only=True`, or a head that was replaced as a whole
        classifier = getattr(module, "head", nn.Identity())
    if not isinstance(classifier, nn.Module):  # a distilled model has two classifiers
        return int(module.num_classes)
    weights = [weight for weight in classifier.parameters() if weight.ndim >= 2]
    return len(weights[-1]) if weights else 0


def _read_input_spec(module: nn.Module) -> InputSpec:
    from timm.data.config import resolve_model_data_config

    config: dict[str, Any] = resolve_model_data_config(module)  # type: ignore[no-untyped-call]
    channels, height, width = config["input_size"]
    if channels not in (1, 3) or config["crop_mode"] == "border":
        raise ExportError(
            f"The model's pretrained_cfg has input_size={config['input_size']} and crop_mode={config['crop_mode']}; "
            "expected 1 or 3 channels, and a crop_mode of center or squash.",
            remedy="Choose another pretrained tag of this architecture.",
        )
    mean, std = (tuple(map(float, config[name])) for name in ("mean", "std"))
    return InputSpec(
        Resize.SQUASH if config["crop_mode"] == "squash" else Resize.CROP,
        to_image_size(height, width),
        to_image_size(*(max(side, math.floor(side / config["crop_pct"])) for side in (height, width))),
        parse_choice(Interpolation, config["interpolation"]),
        mean,
        std,
        # `in_chans=1` leaves three values in `mean`. The first convolution decides the channel count later.
        channels=1 if len(mean) == 1 else 3,
    )


def _read_labels(module: Any, class_count: int) -> ClassLabels | None:
    names = module.pretrained_cfg.get("label_names")
    if isinstance(names, list) and len(names) == class_count:
        return ClassLabels(tuple(names))
    return get_imagenet_labels(class_count)

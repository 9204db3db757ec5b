"""`torchvision/NAME` as a model source. torchvision is slow to import, so it is imported on first use."""

from functools import partial

from trtship.bundle import InputSpec, Interpolation, Resize
from trtship.errors import ExportError, parse_choice
from trtship.export.sources.checkpoints import find_classifier_key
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
    return parse_hub(request.name) == "torchvision"


def load_model(request: ModelLoadRequest) -> LoadedModel:
    from torchvision import models

    name = request.name.removeprefix("torchvision/")
    architecture, _, tag = name.partition(".")
    if architecture not in (known_names := models.list_models(models)):
        raise create_unknown_model_error("torchvision", name, known_names)
    weights_by_tag = models.get_model_weights(architecture).__members__
    if (tag := tag.upper() or "DEFAULT") not in weights_by_tag:
        raise ExportError(
            f"torchvision's {architecture} has no weights {tag}.", remedy=f"Use one of: {', '.join(weights_by_tag)}."
        )
    create_module = partial(models.get_model, architecture)
    if request.weights_path is None:
        module = download_pretrained_model(request.name, partial(create_module, weights=weights_by_tag[tag]))
    elif architecture in ("googlenet", "inception_v3"):
        raise ExportError(
            f"A state dict does not record the transform_input option of {architecture}, which changes its outputs.",
            remedy="Build the model in a function, and pass it as file.py:factory.",
        )
    else:
        module = create_with_weights(create_module, request.weights_path)
    transforms = weights_by_tag[tag].transforms()
    input_spec = InputSpec(
        Resize.CROP,
        transforms.crop_size[0],
        transforms.resize_size[0],
        parse_choice(Interpolation, transforms.interpolation.value),
        tuple(transforms.mean),
        tuple(transforms.std),
    )
    class_count = len(module.state_dict()[find_classifier_key(module)])
    return LoadedModel(module.float().eval(), input_spec, get_imagenet_labels(class_count))

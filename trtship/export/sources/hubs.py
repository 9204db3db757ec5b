"""Name parsing, weight loading and ImageNet labels for the timm and torchvision sources."""

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from torch import Tensor, nn

from trtship.errors import ExportError, format_truncated_list, summarize_exception
from trtship.export.labels import ClassLabels
from trtship.export.sources.checkpoints import (
    find_classifier_key,
    find_weights,
    load_state_strict,
    read_checkpoint,
    to_state_dict,
)
from trtship.export.sources.key_prefixes import remove_key_prefix

log = logging.getLogger(__name__)

_HUB_NAME_PATTERN = re.compile(r"(timm|torchvision)/[\w.-]+")
_IMAGENET_CLASS_COUNT = 1000


def parse_hub(name: str) -> str | None:
    """Return the hub of timm/NAME or torchvision/NAME. Return None for any other `name`, or for an existing file."""
    match = _HUB_NAME_PATTERN.fullmatch(name)
    return match[1] if match and not Path(name).is_file() else None


def is_hub_name(name: str) -> bool:
    return parse_hub(name) is not None


def create_with_weights(
    create_module: Callable[..., nn.Module], weights_path: Path, *, allow_no_classifier: bool = False
) -> nn.Module:
    """Create the architecture with the checkpoint's classifier, and load the checkpoint into it.

    With `allow_no_classifier`, a checkpoint without a classifier gives the architecture with `num_classes=0`.
    """
    weights = find_weights(read_checkpoint(weights_path, stub_unknown_classes=True), weights_path)
    module = create_module()
    key = find_classifier_key(module)
    backbone_keys = [name for name in module.state_dict() if name.partition(".")[0] != key.partition(".")[0]]
    state = remove_key_prefix(to_state_dict(weights, weights_path), backbone_keys, weights_path)
    if key in state:
        parent_name, _, index = key.removesuffix(".weight").rpartition(".")
        is_last_layer = index.isdecimal() and int(index) + 1 == len(list(module.get_submodule(parent_name).children()))
        if is_last_layer and _has_layer(weights, f"{parent_name}.{int(index) + 1}"):
            raise _create_custom_head_error(weights_path, f"a layer after {parent_name}.{index}")
        if len(state[key]) != len(module.state_dict()[key]):
            module = create_module(num_classes=len(state[key]))
    elif state.keys() >= set(backbone_keys[:1]) and (head_name := _find_replaced_head(module, key, state)):
        layer_name = _find_linear_layer(head_name, state, weights, weights_path)
        class_count, feature_count = state[f"{layer_name}.weight"].shape
        module = create_module(num_classes=class_count)
        module.set_submodule(head_name, nn.Linear(feature_count, class_count, f"{layer_name}.bias" in state))
        state = {re.sub(rf"^{re.escape(layer_name)}(?=\.)", head_name, name): state[name] for name in state}
    elif allow_no_classifier and state.keys() < module.state_dict().keys():
        module = create_module(num_classes=0)
    load_state_strict(module, state, weights_path)
    return module


def _find_replaced_head(module: nn.Module, classifier_key: str, state: Mapping[str, Tensor]) -> str | None:
    """Return the name of the classifier, or of the innermost `nn.Sequential` around it, that has keys in `state`."""
    name = classifier_name = classifier_key.removesuffix(".weight")
    while name and (name == classifier_name or isinstance(module.get_submodule(name), nn.Sequential)):
        if any(key.startswith(f"{name}.") for key in state):
            return name
        name = name.rpartition(".")[0]
    return None


def _has_layer(weights: nn.Module | Mapping[str, Tensor], name: str) -> bool:
    """Whether the checkpoint lists `name`, under any prefix. `state_dict()` also lists the layers without weights."""
    layer_names = getattr(weights.state_dict() if isinstance(weights, nn.Module) else weights, "_metadata", ())
    return any(f".{layer_name}".endswith(f".{name}") for layer_name in layer_names)


def _create_custom_head_error(path: Path, finding: str) -> ExportError:
    return ExportError(
        f"--weights {path} has a custom head with {finding}, and a state dict does not record its activation "
        "functions; expected Linear, or Dropout followed by Linear.",
        remedy="Build the model with its head in a function, and pass file.py:factory as MODEL with --weights.",
    )


def _find_linear_layer(
    head_name: str, state: Mapping[str, Tensor], weights: nn.Module | Mapping[str, Tensor], path: Path
) -> str:
    """Return the name of the Linear layer in a head that is `Linear` or `Sequential(Dropout, Linear)`.

    Raises ExportError for any other head, because a state dict does not record the types of layers without weights.
    """
    head_keys = [key for key in state if key.startswith(f"{head_name}.")]
    name = head_keys[0].rpartition(".")[0]
    has_index = [_has_layer(weights, f"{head_name}.{index}") for index in range(3)]
    is_linear = {*head_keys, f"{name}.bias"} == {f"{name}.weight", f"{name}.bias"} and state[f"{name}.weight"].ndim == 2
    is_last_layer = {
        head_name: True,
        f"{head_name}.0": has_index[0] and not has_index[1],
        f"{head_name}.1": not has_index[2],
    }
    if not (is_linear and is_last_layer.get(name)):
        raise _create_custom_head_error(path, f"the keys {format_truncated_list(head_keys, 4)}")
    log.info("Loading the head %s of %s as Linear, after Dropout if it is the second layer", name, path)
    return name


def download_pretrained_model(name: str, create_pretrained: Callable[[], nn.Module]) -> nn.Module:
    """Call `create_pretrained`, and convert any failure into an ExportError that mentions `name`."""
    try:
        return create_pretrained()
    except Exception as error:  # each hub's client has its own exception types
        raise ExportError(
            f"Cannot download the pretrained weights of {name}: {summarize_exception(error)}.",
            remedy="Check the network connection, or pass a local file with --weights.",
        ) from error


def create_unknown_model_error(hub: str, name: str, known_names: Iterable[str]) -> ExportError:
    nearest_names = difflib.get_close_matches(name, list(known_names), n=4, cutoff=0)
    return ExportError(
        f"{hub} has no classifier {name!r}.", remedy=f"The nearest names are: {', '.join(nearest_names)}."
    )


def get_imagenet_labels(class_count: int) -> ClassLabels | None:
    """Return the ImageNet-1k labels if `class_count` is 1000, or else None."""
    from timm.data.imagenet_info import ImageNetInfo

    if class_count != _IMAGENET_CLASS_COUNT:
        return None
    info = ImageNetInfo()
    synsets = tuple(info.label_names())  # type: ignore[no-untyped-call]
    return ClassLabels(tuple(map(info.label_name_to_description, synsets)), synsets)

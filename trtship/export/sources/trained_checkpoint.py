"""The checkpoint that `trtship train` writes: a safetensors file with `CheckpointMetadata` in its header."""

import dataclasses
import json
from pathlib import Path

import msgspec
import safetensors.torch
from torch import nn

from trtship.bundle import InputSpec
from trtship.bundle.atomic import write_file
from trtship.bundle.input_spec import to_height_width
from trtship.bundle.schema import Record, is_unknown_feature
from trtship.errors import ExportError
from trtship.export.labels import ClassLabels
from trtship.export.sources.checkpoints import is_safetensors, load_state_strict, read_checkpoint
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.sources.python_module import prepare_module

FORMAT_VERSION = 1
_HEADER_KEY = "trtship"
_UPGRADE_REMEDY = "Upgrade trtship."


class CheckpointMetadata(Record, frozen=True):
    architecture: str
    labels: tuple[str, ...]
    preprocessing: InputSpec


def can_load(request: ModelLoadRequest) -> bool:
    path = Path(request.name)
    try:
        return path.is_file() and _read_header_entry(path) is not None
    except (OSError, safetensors.SafetensorError):  # `pickled_model` reports an unreadable or corrupt file
        return False


def load_model(request: ModelLoadRequest) -> LoadedModel:
    # These import timm and torchvision, which are slow to import.
    from trtship.models.architectures import get_architecture
    from trtship.models.detectors import resample_position_biases

    path = request.validate_model_file()
    state, metadata = read_checkpoint(path), read_checkpoint_metadata(path)
    assert metadata is not None
    architecture = get_architecture(metadata.architecture)
    size = request.size or metadata.preprocessing.size
    for side in to_height_width(size):
        architecture.create_input_spec(side)  # raises OptionError for an unsupported size
    module = architecture.build(metadata.labels, size)
    load_state_strict(module, resample_position_biases(module, state), path)
    return dataclasses.replace(
        prepare_module(module),
        preprocessing=metadata.preprocessing,
        labels=ClassLabels(metadata.labels),
        task=architecture.task,
        preprocessing_origin="from the checkpoint",
    )


def write_checkpoint(path: Path, module: nn.Module, metadata: CheckpointMetadata) -> None:
    state = {name: value.cpu().contiguous() for name, value in module.state_dict().items()}
    header_entry = json.dumps({"format_version": FORMAT_VERSION, **msgspec.to_builtins(metadata)})
    write_file(path, safetensors.torch.save(state, {_HEADER_KEY: header_entry}))


def read_checkpoint_metadata(path: Path) -> CheckpointMetadata | None:
    """Return None if `trtship train` did not write `path`. Raises ExportError for corrupt or unsupported metadata."""
    header_entry = _read_header_entry(path)
    if header_entry is None:
        return None
    try:
        fields = json.loads(header_entry)
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise ExportError(
                f"{path} was written by a newer trtship: format_version is {version}, expected {FORMAT_VERSION}.",
                remedy=_UPGRADE_REMEDY,
            )
        del fields["format_version"]
        return msgspec.convert(fields, CheckpointMetadata)
    except (ValueError, KeyError, TypeError) as error:
        if is_unknown_feature(error):
            raise ExportError(f"{path} was written by a newer trtship: {error}.", remedy=_UPGRADE_REMEDY) from None
        raise ExportError(f"The header of {path} is corrupt ({error}).", remedy="Copy the checkpoint again.") from None


def _read_header_entry(path: Path) -> str | None:
    if not is_safetensors(path):
        return None
    with safetensors.safe_open(path, "pt") as file:
        header: dict[str, str] = file.metadata() or {}
    return header.get(_HEADER_KEY)

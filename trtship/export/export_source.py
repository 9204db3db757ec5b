"""Loading a model, and inferring the manifest of its future bundle."""

import os
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from trtship.bundle import (
    Manifest,
    SourceRecord,
    Task,
)
from trtship.bundle.store import check_destination
from trtship.export.options import ExportOptions
from trtship.export.sources.hubs import is_hub_name
from trtship.export.sources.registry import ModelSource, load_model
from trtship.export.spec_inference import NormalizationSelector, infer_model_spec
from trtship.progress import track_step
from trtship.types import StrPath


@dataclass(frozen=True)
class ExportSource:
    """A loaded model that has not been traced yet, with the manifest and the path of its future bundle."""

    module: nn.Module
    manifest: Manifest
    bundle_path: StrPath


def open_source(
    model: ModelSource,
    output: StrPath,
    options: ExportOptions,
    select_normalization: NormalizationSelector | None = None,
) -> ExportSource:
    """Check that a bundle can be written to `output`, then load `model` and infer its `ModelSpec`."""
    check_destination(output)
    with track_step("Loading the model"):
        loaded = load_model(
            model,
            options.weights,
            options.parse_size(),
            keep_decoding=str(options.task).lower() == Task.RAW,
            trust_code=options.trust_code,
        )
        spec = infer_model_spec(loaded, options, select_normalization)
        manifest = Manifest(spec, _create_source_record(model, options, Path(output)))
        return ExportSource(loaded.module, manifest, output)


def _create_source_record(model: ModelSource, options: ExportOptions, bundle_path: Path) -> SourceRecord:
    def to_relative_path(path: StrPath) -> str:
        """The "./" prefix, which pathlib would drop, prevents a path from being parsed as a hub name."""
        return os.path.join(os.curdir, os.path.relpath(Path(path).resolve(), bundle_path.resolve()))  # noqa: PTH118

    if isinstance(model, nn.Module):
        return SourceRecord(None, None)
    name = os.fspath(model)
    weights = None if options.weights is None else to_relative_path(options.weights)
    return SourceRecord(name if is_hub_name(name) else to_relative_path(name), weights)

"""Loading the PyTorch model that a bundle was exported from."""

import os
import shlex
from dataclasses import dataclass

from torch import nn

from trtship.bundle import Bundle, Precision, get_model_filename
from trtship.errors import ExportError, ParityError, UnavailableError
from trtship.export.parity import check_parity
from trtship.export.sources.factory import is_factory_name
from trtship.export.sources.hubs import is_hub_name
from trtship.export.sources.onnx_module import OnnxModule
from trtship.export.sources.registry import ModelSource, load_model
from trtship.types import StrPath

_PYTORCH_MODEL_REMEDY = "Pass the PyTorch model with --model."


@dataclass(frozen=True)
class SourceModel:
    """A bundle's source module, and the `load_model` arguments that load it in another process."""

    module: nn.Module
    name: str | None  # None for a module that was passed from Python
    weights: str | None


def load_source_model(
    bundle: Bundle, model: ModelSource | None, weights: StrPath | None, *, verify_parity: bool = True
) -> SourceModel:
    """Load `model` and `weights`, which default to those that the manifest of `bundle` records.

    Raises:
        UnavailableError: The recorded model cannot be loaded safely, or the model is an .onnx or .pt2 file.
        ExportError: An explicit `model` cannot be loaded.
        ParityError: `verify_parity` is set, and the model's outputs differ from those of the bundle's FP32 graph.
    """
    recorded_weights, spec = bundle.manifest.source.weights, bundle.manifest.description
    source = _resolve_recorded_model(bundle) if model is None else model
    name = None if isinstance(source, nn.Module) else os.fspath(source)
    if weights is None and recorded_weights and name and (is_hub_name(name) or is_factory_name(name)):
        weights = _resolve_recorded_path(bundle, recorded_weights)
    try:
        module = load_model(source, weights, spec.preprocessing.size).module
    except ExportError as error:
        if model is not None:
            raise
        remedy = f"{error.remedy} If the source model has moved, pass --model and --weights.".lstrip()
        raise UnavailableError(error.reason, remedy=remedy) from None
    if isinstance(module, OnnxModule):
        raise UnavailableError(
            f"{name} is an .onnx or .pt2 file, which has no eager model to compare with.", remedy=_PYTORCH_MODEL_REMEDY
        )
    try:
        if verify_parity:
            check_parity(module, bundle.read(get_model_filename(Precision.FP32)), Precision.FP32, spec)
    except ParityError:
        raise ParityError(
            f"The outputs of {name or 'the module'} do not match those of {bundle.path}, so they cannot be compared.",
            remedy="Convert the model again if it has changed, or pass the original with --model and --weights.",
        ) from None
    return SourceModel(module, name, None if weights is None else os.fspath(weights))


def _resolve_recorded_model(bundle: Bundle) -> str:
    """Return the model name in the manifest. The bundle is untrusted, so a source that can execute code is rejected."""
    name = bundle.manifest.source.model
    if name is None:
        raise UnavailableError(
            "The bundle was exported from an in-memory nn.Module.", remedy="Pass that module, or --model."
        )
    if is_hub_name(name):
        return name
    name = _resolve_recorded_path(bundle, name)
    if name.lower().endswith(".pt2"):
        raise UnavailableError(
            "The bundle was exported from a .pt2 file, which can execute code when loaded.",
            remedy=_PYTORCH_MODEL_REMEDY,
        )
    if is_factory_name(name):
        raise UnavailableError(
            "The manifest names a Python factory, which is executed only on explicit request.",
            remedy=f"Add: --model {shlex.quote(name)}",
        )
    return name


def _resolve_recorded_path(bundle: Bundle, relative_path: str) -> str:
    """Convert a path relative to `bundle` into one relative to the working directory."""
    return os.path.relpath((bundle.path / relative_path).resolve())

"""The table of model sources, and `load_model`, which selects one."""

import os
from pathlib import Path

from torch import nn

from trtship.bundle.input_spec import ImageSize
from trtship.export.sources import (
    exported_program,
    factory,
    onnx_file,
    pickled_model,
    python_module,
    timm_hub,
    torchvision_hub,
    trained_checkpoint,
)
from trtship.export.sources.interface import ModelLoadRequest, SourceLoader
from trtship.export.sources.loaded_model import LoadedModel
from trtship.types import StrPath

ModelSource = StrPath | nn.Module

# The first source that accepts a request loads it. The last one accepts every request.
SOURCES: tuple[SourceLoader, ...] = (
    python_module,
    timm_hub,
    torchvision_hub,
    factory,
    onnx_file,
    exported_program,
    trained_checkpoint,
    pickled_model,
)


def load_model(
    model: ModelSource,
    weights: StrPath | None = None,
    size: ImageSize | None = None,
    *,
    keep_decoding: bool = False,
    trust_code: bool = False,
) -> LoadedModel:
    """Load a model with the metadata that its source provides.

    Args:
        model: A module, a file path, timm/NAME, torchvision/NAME or file.py:factory.
        weights: A checkpoint to load into a module, a hub architecture or a factory's model.
        size: The input size, for architectures and ONNX graphs that need one in order to be loaded.
        keep_decoding: Keep the box decoding that follows a YOLO head in an ONNX graph.
        trust_code: Allow loading a file that can execute code.

    Raises:
        ExportError: The model or the weights cannot be loaded.
    """
    module, name = (model, "") if isinstance(model, nn.Module) else (None, os.fspath(model))
    request = ModelLoadRequest(
        module, name, None if weights is None else Path(weights), size, keep_decoding, trust_code
    )
    return next(source for source in SOURCES if source.can_load(request)).load_model(request)

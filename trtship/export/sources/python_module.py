"""An in-memory `nn.Module` as a model source, and the preparation that every source of PyTorch modules shares."""

import copy
from pathlib import Path

from torch import nn

from trtship.export.sources.checkpoints import find_weights, load_state_strict, read_checkpoint, to_state_dict
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.sources.timm_hub import is_timm_module, prepare_timm_module
from trtship.export.sources.yolo_modules import (
    apply_training_size,
    is_yolov5_like,
    prepare_yolo_module,
    unwrap_ultralytics_model,
)


def can_load(request: ModelLoadRequest) -> bool:
    return request.module is not None


def load_model(request: ModelLoadRequest) -> LoadedModel:
    assert request.module is not None
    return prepare_module(copy.deepcopy(unwrap_ultralytics_model(request.module)), request.weights_path)


def prepare_module(module: nn.Module, weights_path: Path | None = None) -> LoadedModel:
    """Prepare `module` for export in place, load `weights_path` into it, and read its YOLO or timm metadata.

    DataParallel, DistributedDataParallel and torch.compile wrappers are removed.
    """
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = next(module.children())
    module.cpu().float().eval()
    if weights_path is None:
        return _prepare_by_family(module)
    checkpoint = read_checkpoint(weights_path, stub_unknown_classes=True)
    weights = find_weights(checkpoint, weights_path)
    load_state_strict(module, to_state_dict(weights, weights_path), weights_path)
    if is_yolov5_like(module) and hasattr(weights, "names"):
        module.names = weights.names
    return apply_training_size(_prepare_by_family(module), checkpoint)


def _prepare_by_family(module: nn.Module) -> LoadedModel:
    if yolo_model := prepare_yolo_module(module):
        return yolo_model
    return prepare_timm_module(module) if is_timm_module(module) else LoadedModel(module)

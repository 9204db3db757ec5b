"""A checkpoint that contains a pickled `nn.Module`, as YOLOv5 and Ultralytics write them, as a model source."""

from torch import nn

from trtship.errors import ExportError
from trtship.export.sources.checkpoints import find_weights, read_checkpoint, read_trusted_checkpoint
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.sources.python_module import prepare_module
from trtship.export.sources.yolo_modules import apply_training_size


def can_load(request: ModelLoadRequest) -> bool:
    """Accept every request: checkpoints have no fixed suffix, and `load_model` reports an invalid file."""
    return True


def load_model(request: ModelLoadRequest) -> LoadedModel:
    path = request.validate_model_file()
    checkpoint = read_trusted_checkpoint(path) if request.trust_code else read_checkpoint(path)
    module = find_weights(checkpoint, path)
    if not isinstance(module, nn.Module):
        raise ExportError(
            f"{path} holds weights but no architecture.",
            remedy=f"Pass timm/NAME, torchvision/NAME or file.py:factory as MODEL, and add: --weights {path}",
        )
    return apply_training_size(prepare_module(module), checkpoint)

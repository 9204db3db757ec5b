"""The interface that each source module implements."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch import nn

from trtship.bundle.input_spec import ImageSize
from trtship.errors import ExportError
from trtship.export.sources.loaded_model import LoadedModel

_UNSUPPORTED_SUFFIXES = (".py", ".engine", ".plan")
_MODEL_REMEDY = (
    "MODEL must be a checkpoint from `trtship train`, a YOLO .pt file, an .onnx or .pt2 file, timm/NAME, "
    "torchvision/NAME or file.py:factory."
)


@dataclass(frozen=True)
class ModelLoadRequest:
    """The arguments of `registry.load_model`. The model is either `module` or `name`."""

    module: nn.Module | None
    name: str  # a path, a hub name or file.py:factory; empty if `module` is set
    weights_path: Path | None
    size: ImageSize | None
    keep_decoding: bool
    trust_code: bool = False

    @property
    def suffix(self) -> str:
        return Path(self.name).suffix.lower()

    def validate_model_file(self) -> Path:
        """Return `name` as the path of a file that contains both the architecture and the weights.

        Raises:
            ExportError: The file is missing or has an unsupported suffix, or `weights_path` is set.
        """
        path = Path(self.name)
        if not path.is_file():
            raise ExportError(f"Model file not found: {self.name}.", remedy=_MODEL_REMEDY)
        if self.suffix in _UNSUPPORTED_SUFFIXES:
            raise ExportError(f"Cannot export {self.name}: unsupported file type {self.suffix}.", remedy=_MODEL_REMEDY)
        if self.weights_path:
            raise ExportError(f"{self.name} already contains weights.", remedy="Omit --weights.")
        return path


class SourceLoader(Protocol):
    """The two functions of a source module."""

    def can_load(self, request: ModelLoadRequest) -> bool:
        """Whether `request` names a model of this source. Must not raise, or execute code from the model."""

    def load_model(self, request: ModelLoadRequest) -> LoadedModel:
        """Load the model. Raises ExportError on failure."""

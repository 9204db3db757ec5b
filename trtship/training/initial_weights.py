"""Reads or downloads the weights that a training run starts from."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from trtship.errors import TrainingError, summarize_exception
from trtship.export.sources.checkpoints import load_state_strict, read_state_dict
from trtship.export.sources.trained_checkpoint import CheckpointMetadata, read_checkpoint_metadata
from trtship.models.architectures import get_architecture
from trtship.models.classifiers import WeightMapping
from trtship.models.detectors import resample_position_biases


@dataclass(frozen=True)
class InitialWeights:
    state_dict: WeightMapping
    source: str  # a path or a description, for messages
    metadata: CheckpointMetadata | None = None  # None unless `trtship train` wrote the checkpoint

    def matches_model(self, metadata: CheckpointMetadata) -> bool:
        """Whether these weights were trained with the architecture and labels in `metadata`."""
        if self.metadata is None:
            return False
        return (self.metadata.architecture, self.metadata.labels) == (metadata.architecture, metadata.labels)


def resolve_initial_weights(architecture_name: str, checkpoint_path: Path | None) -> InitialWeights | None:
    """Read `checkpoint_path`, or download the architecture's ImageNet weights. Returns None if it has none.

    Raises TrainingError if the download fails.
    """
    if checkpoint_path:
        state_dict = read_state_dict(checkpoint_path)
        return InitialWeights(state_dict, str(checkpoint_path), read_checkpoint_metadata(checkpoint_path))
    download_weights = get_architecture(architecture_name).download_weights
    try:
        return InitialWeights(download_weights(), "ImageNet weights") if download_weights else None
    except Exception as error:  # each model hub's client has its own exception types
        raise TrainingError(
            f"Cannot download the ImageNet weights for {architecture_name}: {summarize_exception(error)}.",
            remedy="Check the network, pass a local file with --weights, or use random weights with --no-pretrained.",
        ) from error


def load_weights(module: nn.Module, weights: WeightMapping, source: str, new_keys: Collection[str] = ()) -> None:
    """Load `weights` strictly, except for `new_keys`, which keep their current values. Raises ExportError."""
    new_weights = {key: value for key, value in module.state_dict().items() if key in new_keys}
    load_state_strict(module, {**resample_position_biases(module, weights), **new_weights}, source)

"""The interface that each trainable task implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path

from numpy.random import Generator
from torch import Tensor, nn

from trtship.bundle import InputSpec, ModelSpec
from trtship.evaluation.datasets import Dataset
from trtship.models.classifiers import WeightMapping
from trtship.runtime.imaging.images import Pixels
from trtship.training.hyperparameters import Hyperparameters
from trtship.types import Float64Array

# An augmented image of `InputSpec.image_shape`, and its targets: one row per label, starting with the class ID.
TrainingSample = tuple[Pixels, Float64Array]
# Takes an image's index in the dataset. The result must depend only on the arguments, so that a run is reproducible.
SampleFactory = Callable[[int, Generator], TrainingSample]


class TrainingTask(ABC):
    default_epoch_count: int
    default_batch_size: int
    min_class_count: int

    @abstractmethod
    def create_default_hyperparameters(self, architecture_name: str) -> Hyperparameters:
        """Return the defaults for the Adam optimizer."""

    @abstractmethod
    def create_model_spec(self, module: nn.Module, labels: tuple[str, ...], input_spec: InputSpec) -> ModelSpec:
        """Return the spec with which the runtime postprocesses the outputs of `module`."""

    @abstractmethod
    def transfer_weights(self, module: nn.Module, weights: WeightMapping, source: str) -> set[str]:
        """Load `weights` that were trained on other labels, and return the state dict keys that remain untrained.

        Raises ExportError, which names `source`, if the weights do not match the architecture.
        """

    @abstractmethod
    def create_sample_factory(
        self, dataset: Dataset, input_spec: InputSpec, hyperparameters: Hyperparameters
    ) -> SampleFactory:
        """Return the function that loads and augments one image of `dataset`."""

    @abstractmethod
    def compute_losses(
        self, outputs: Sequence[Tensor], targets: Tensor, spec: ModelSpec, hyperparameters: Hyperparameters
    ) -> dict[str, Tensor]:
        """Return the weighted loss terms by name. `targets` has the samples' rows, prefixed with their batch index."""

    @abstractmethod
    def write_dataset(self, dataset: Dataset, labels: tuple[str, ...], output_directory: Path) -> None:
        """Write `dataset` in a format that `read_task_dataset` reads, with symbolic links to the images."""


def link_image(image_path: Path, image_index: int, output_directory: Path) -> Path:
    """Create a symbolic link to `image_path` in `output_directory`, named after `image_index`, and return its path."""
    output_directory.mkdir(parents=True, exist_ok=True)
    link_path = output_directory / f"{image_index}{image_path.suffix}"
    link_path.symlink_to(image_path.resolve())
    return link_path

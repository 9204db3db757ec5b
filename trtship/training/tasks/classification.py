"""Single-label classification: random resized crops and cross-entropy. A sample's target row is its class ID."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from trtship.bundle import InputSpec, ModelSpec, Resize
from trtship.evaluation.datasets import Dataset
from trtship.export.sources.checkpoints import find_classifier_key
from trtship.models.classifiers import WeightMapping, initialize_se_as_identity
from trtship.runtime.imaging.decoding import decode_for_network
from trtship.runtime.imaging.images import Pixels, to_pil_image
from trtship.training.augmentation import (
    create_translation_matrix,
    jitter_hue_saturation,
    sample_rotation_matrix,
    warp_image,
)
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.initial_weights import load_weights
from trtship.training.tasks.base import SampleFactory, TrainingSample, TrainingTask, link_image


class ClassificationTrainingTask(TrainingTask):
    default_epoch_count = 80
    default_batch_size = 32
    min_class_count = 2

    def create_default_hyperparameters(self, architecture_name: str) -> Hyperparameters:
        return Hyperparameters(rotation=15)

    def create_model_spec(self, module: nn.Module, labels: tuple[str, ...], input_spec: InputSpec) -> ModelSpec:
        return ModelSpec(labels, input_spec, None)

    def transfer_weights(self, module: nn.Module, weights: WeightMapping, source: str) -> set[str]:
        """The head is always reinitialized, because an equal class count does not imply the same classes."""
        head_prefix = find_classifier_key(module).removesuffix("weight")
        # With zero weights, the untrained head backpropagates no random gradients into the pretrained layers.
        nn.init.zeros_(module.get_parameter(f"{head_prefix}weight"))
        lacks_se_weights = not any(".se." in key for key in weights)
        new_se_keys = {key for key in module.state_dict() if lacks_se_weights and ".se." in key}
        new_keys = new_se_keys | {key for key in module.state_dict() if key.startswith(head_prefix)}
        # GoogLeNet's auxiliary heads are not built.
        weights = {key: value for key, value in weights.items() if not key.startswith(("aux1.", "aux2."))}
        load_weights(module, weights, source, new_keys)
        if new_se_keys:
            initialize_se_as_identity(module)
        return new_keys

    def create_sample_factory(
        self, dataset: Dataset, input_spec: InputSpec, hyperparameters: Hyperparameters
    ) -> SampleFactory:
        def create_sample(image_index: int, rng: Generator) -> TrainingSample:
            pixels = _load_random_crop(dataset.images[image_index], input_spec, hyperparameters, rng)
            targets = dataset.ground_truths[image_index].class_id[None].astype(np.float64)
            return jitter_hue_saturation(pixels, hyperparameters, rng), targets

        return create_sample

    def compute_losses(
        self, outputs: Sequence[Tensor], targets: Tensor, spec: ModelSpec, hyperparameters: Hyperparameters
    ) -> dict[str, Tensor]:
        class_ids = targets[:, 1].long()
        return {
            "class": functional.cross_entropy(outputs[0], class_ids, label_smoothing=hyperparameters.label_smoothing)
        }

    def write_dataset(self, dataset: Dataset, labels: tuple[str, ...], output_directory: Path) -> None:
        """Write one subdirectory per class."""
        for image_index, (image_path, ground_truth) in enumerate(
            zip(dataset.images, dataset.ground_truths, strict=True)
        ):
            link_image(image_path, image_index, output_directory / labels[ground_truth.class_id[0]])


def _load_random_crop(
    image_path: Path, input_spec: InputSpec, hyperparameters: Hyperparameters, rng: Generator
) -> Pixels:
    """Load a crop with a random area, position, rotation and flip."""
    input_size, crop_size = np.array([input_spec.width, input_spec.height]), max(input_spec.width, input_spec.height)
    area_fraction = 1 - hyperparameters.crop * rng.random()
    resize_to = round(crop_size / math.sqrt(area_fraction))
    image = to_pil_image(decode_for_network(image_path, InputSpec(Resize.CROP, crop_size, resize_to))[0])
    # Crops come from a central window with an aspect ratio of at most 2, which bounds an elongated image's memory.
    min_dimension = min(image.size)
    window_size = np.minimum(image.size, 2 * min_dimension)
    window_origin = (image.size - window_size) / 2
    width, height = np.round(window_size * resize_to / min_dimension).astype(int).tolist()
    resized = image.resize((width, height), Image.Resampling.BILINEAR, (*window_origin, *(window_origin + window_size)))
    centre = input_size / 2 + rng.random(2) * ((width, height) - input_size)
    rotation = sample_rotation_matrix(hyperparameters, rng)
    matrix = create_translation_matrix(input_size / 2) @ rotation @ create_translation_matrix(-centre)
    return warp_image(np.asarray(resized), matrix, input_spec)

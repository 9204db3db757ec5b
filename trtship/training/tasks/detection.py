"""Detection with a YOLOv5 anchor head. A sample's target rows are (class ID, x1, y1, x2, y2), in input pixels."""

import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from trtship.bundle import AnchorHead, InputSpec, ModelSpec
from trtship.evaluation.datasets import Dataset
from trtship.models.classifiers import WeightMapping
from trtship.models.detectors import SwinBackbone
from trtship.models.yolov5 import Detect, Yolov5
from trtship.runtime.imaging.decoding import preprocess_with_transform
from trtship.training.augmentation import (
    apply_motion_blur,
    create_translation_matrix,
    jitter_brightness_contrast,
    jitter_hue_saturation,
    sample_rotation_matrix,
    warp_image,
)
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.initial_weights import load_weights
from trtship.training.tasks.base import SampleFactory, TrainingSample, TrainingTask, link_image
from trtship.training.tasks.detection_loss import compute_detection_losses
from trtship.types import Float64Array

_CACHE_BYTES = 256 << 20  # the limit for resized images, in each data loader process
_MIN_VISIBLE_FRACTION = 0.2  # of a box's area after augmentation
_MIN_BOX_DIMENSION = 2  # pixels
_BACKBONE_PREFIX = "model.0."


class DetectionTrainingTask(TrainingTask):
    default_epoch_count = 100
    default_batch_size = 16
    min_class_count = 1

    def create_default_hyperparameters(self, architecture_name: str) -> Hyperparameters:
        if architecture_name == "swin-yolov5":
            return Hyperparameters(learning_rate=2e-4, new_layer_boost=5)
        return Hyperparameters(learning_rate=1e-3)

    def create_model_spec(self, module: nn.Module, labels: tuple[str, ...], input_spec: InputSpec) -> ModelSpec:
        assert isinstance(module, Yolov5)
        return ModelSpec(labels, input_spec, module.head)

    def transfer_weights(self, module: nn.Module, weights: WeightMapping, source: str) -> set[str]:
        """`weights` may be a detector's, or a Swin classifier's, which initialize only the backbone."""
        assert isinstance(module, Yolov5)
        new_keys = set[str]()
        if isinstance(module.model[0], SwinBackbone) and not any(key.startswith("model.") for key in weights):
            module_state = module.state_dict()
            weights = {
                _BACKBONE_PREFIX + key: weights[key] for key in weights if _BACKBONE_PREFIX + key in module_state
            }
            new_keys = {key for key in module_state if not key.startswith(_BACKBONE_PREFIX)}
        else:
            weights = _reinitialize_class_weights(module, weights)
        load_weights(module, weights, source, new_keys)
        return new_keys

    def create_sample_factory(
        self, dataset: Dataset, input_spec: InputSpec, hyperparameters: Hyperparameters
    ) -> SampleFactory:
        return _MosaicAugmenter(dataset, input_spec, hyperparameters).create_sample

    def compute_losses(
        self, outputs: Sequence[Tensor], targets: Tensor, spec: ModelSpec, hyperparameters: Hyperparameters
    ) -> dict[str, Tensor]:
        assert isinstance(spec.head, AnchorHead)
        return compute_detection_losses(outputs, targets, spec.head, spec.preprocessing, hyperparameters)

    def write_dataset(self, dataset: Dataset, labels: tuple[str, ...], output_directory: Path) -> None:
        """Write the images and their COCO annotations, `labels.json`, to one directory."""
        link_paths = [link_image(path, index, output_directory) for index, path in enumerate(dataset.images)]
        annotations = [
            {"image_id": index, "category_id": class_id, "bbox": [x1, y1, x2 - x1, y2 - y1], "iscrowd": int(is_ignored)}
            for index, ground_truth in enumerate(dataset.ground_truths)
            for class_id, (x1, y1, x2, y2), is_ignored in zip(
                ground_truth.class_id.tolist(), ground_truth.xyxy.tolist(), ground_truth.ignored, strict=True
            )
        ]
        document = {
            "images": [{"id": index, "file_name": path.name} for index, path in enumerate(link_paths)],
            "categories": [{"id": class_id, "name": label} for class_id, label in enumerate(labels)],
            "annotations": annotations,
        }
        (output_directory / "labels.json").write_text(json.dumps(document))


def _reinitialize_class_weights(module: Yolov5, weights: WeightMapping) -> WeightMapping:
    """Return `weights` with the head's class channels taken from `module`. Box and objectness channels are retained."""
    detect, head_prefix = module.model[-1], f"model.{len(module.model) - 1}.m."
    assert isinstance(detect, Detect)
    adapted = {key: value for key, value in weights.items() if not key.endswith("anchor_grid")}
    anchor_count = detect.anchors.shape[1]
    for key, initial in detect.m.state_dict(prefix=head_prefix).items():
        if key in adapted and adapted[key].shape[1:] == initial.shape[1:] and len(adapted[key]) % anchor_count == 0:
            pretrained_rows = torch.unflatten(adapted[key].to(initial), 0, (anchor_count, -1))
            initial_rows = torch.unflatten(initial, 0, (anchor_count, -1))
            adapted[key] = torch.cat([pretrained_rows[:, :5], initial_rows[:, 5:]], dim=1).flatten(0, 1)
    return adapted


class _MosaicAugmenter:
    """Applies mosaic, a random perspective warp, colour jitter and motion blur, in that order."""

    def __init__(self, dataset: Dataset, input_spec: InputSpec, hyperparameters: Hyperparameters) -> None:
        self._dataset, self._input_spec, self._hyperparameters = dataset, input_spec, hyperparameters
        self._input_size = np.array([input_spec.width, input_spec.height])
        self._load_cached_sample = lru_cache(_CACHE_BYTES // int(np.prod(input_spec.shape)))(self._load_sample)

    def create_sample(self, image_index: int, rng: Generator) -> TrainingSample:
        hyperparameters = self._hyperparameters
        if rng.random() < hyperparameters.mosaic:
            pixels, targets = self._create_mosaic([image_index, *rng.integers(len(self._dataset.images), size=3)], rng)
            centre = self._input_size + rng.uniform(-0.5, 0.5, 2) * self._input_size
        else:
            pixels, targets = self._load_cached_sample(image_index)
            centre = np.array(pixels.shape[1::-1]) / 2
        matrix = self._sample_homography(centre, rng)
        pixels = warp_image(pixels, matrix, self._input_spec)
        pixels = jitter_hue_saturation(pixels, hyperparameters, rng)
        pixels = jitter_brightness_contrast(pixels, hyperparameters, rng)
        if rng.random() < hyperparameters.motion_blur:
            pixels = apply_motion_blur(pixels, rng)
        return pixels, self._transform_targets(targets, matrix)

    def _load_sample(self, image_index: int) -> TrainingSample:
        """Load the image with the runtime's preprocessing, without its padding. Crowd regions are excluded."""
        letterbox, transform = preprocess_with_transform(self._dataset.images[image_index], self._input_spec)
        ground_truth = self._dataset.ground_truths[image_index]
        scale = np.tile([transform.resized_width / transform.width, transform.resized_height / transform.height], 2)
        targets = np.column_stack([ground_truth.class_id.astype(np.float64), ground_truth.xyxy * scale])
        return transform.remove_padding(letterbox), targets[~ground_truth.crowd]

    def _create_mosaic(self, image_indices: list[int], rng: Generator) -> TrainingSample:
        """Tile four images around the centre of a canvas with twice the input's width and height."""
        input_height, input_width, channels = self._input_spec.image_shape
        canvas = np.full((2 * input_height, 2 * input_width, channels), self._input_spec.pad_value, np.uint8)
        shifted_targets = []
        for quadrant, image_index in enumerate(rng.permutation(image_indices).tolist()):
            pixels, targets = self._load_cached_sample(image_index)
            height, width, _ = pixels.shape
            left, top = input_width - width * (quadrant % 2), input_height - height * (quadrant // 2)
            canvas[top : top + height, left : left + width] = pixels
            shifted_targets.append(targets + np.array([0, left, top, left, top]))
        return canvas, np.concatenate(shifted_targets)

    def _sample_homography(self, centre: Float64Array, rng: Generator) -> Float64Array:
        """Return a random rotation, scale, shear and perspective about `centre`, which it maps into the input."""
        hyperparameters = self._hyperparameters
        scale = 1 + hyperparameters.scale * rng.uniform(-1, 1)
        distortion = np.diag([scale, scale, 1])
        distortion[[0, 1], [1, 0]] = scale * np.tan(np.radians(hyperparameters.shear * rng.uniform(-1, 1, 2)))
        distortion[2, :2] = hyperparameters.perspective * rng.uniform(-1, 1, 2) / self._input_size
        destination = self._input_size * (0.5 + hyperparameters.translation * rng.uniform(-1, 1, 2))
        rotation = sample_rotation_matrix(hyperparameters, rng)
        return create_translation_matrix(destination) @ distortion @ rotation @ create_translation_matrix(-centre)

    def _transform_targets(self, targets: Float64Array, matrix: Float64Array) -> Float64Array:
        """Return the clipped bounding box of each warped box, and drop mostly hidden or tiny boxes."""
        homogeneous_corners = np.insert(targets[:, [[1, 2], [3, 2], [1, 4], [3, 4]]], 2, 1, axis=2) @ matrix.T
        corners = homogeneous_corners[..., :2] / homogeneous_corners[..., 2:]
        boxes = np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)
        clipped_boxes = boxes.clip(0, np.tile(self._input_size, 2))
        sizes, clipped_sizes = (xyxy[:, 2:] - xyxy[:, :2] for xyxy in (boxes, clipped_boxes))
        is_visible = clipped_sizes.prod(axis=1) > _MIN_VISIBLE_FRACTION * sizes.prod(axis=1)
        is_visible &= clipped_sizes.min(axis=1) >= _MIN_BOX_DIMENSION
        return np.column_stack([targets[is_visible, 0], clipped_boxes[is_visible]])

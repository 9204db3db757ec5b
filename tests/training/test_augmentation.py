from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.synthetic_images import create_noise, create_scene, create_shape_image, encode_image
from trtship.bundle import InputSpec, Resize, Task
from trtship.evaluation.datasets import Box, Dataset, GroundTruth
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.tasks import get_training_task


def create_sample(dataset, input_spec, hyperparameters, seed=0):
    sample_factory = get_training_task(dataset.task).create_sample_factory(dataset, input_spec, hyperparameters)
    return sample_factory(seed % len(dataset.images), np.random.default_rng(seed))


@pytest.fixture(scope="module")
def white_box_dataset(tmp_path_factory):
    """Four black images of different sizes, each with one labelled white rectangle."""
    directory, ground_truths = tmp_path_factory.mktemp("white_boxes"), []
    for seed, size in enumerate([(300, 200), (90, 160), (64, 64), (900, 300)]):
        pixels, (x1, y1, x2, y2) = np.zeros((*size[::-1], 3), np.uint8), create_shape_image(seed, *[min(size)] * 2)[2]
        pixels[y1:y2, x1:x2] = 255
        (directory / f"{seed}.png").write_bytes(encode_image(pixels))
        ground_truths.append(GroundTruth.from_boxes([Box(seed, (x1, y1, x2, y2))]))
    return Dataset(Task.DETECT, sorted(directory.iterdir()), ground_truths, None)


@settings(max_examples=60)
@given(seed=st.integers(0, 1 << 30), is_distorted=st.booleans())
def test_augmented_boxes_enclose_their_objects(white_box_dataset, seed, is_distorted):
    hyperparameters = Hyperparameters(brightness=0, contrast=0, motion_blur=0.5, perspective=0)
    if is_distorted:
        hyperparameters = replace(hyperparameters, rotation=20, shear=8, perspective=0.25)
    pixels, targets = create_sample(white_box_dataset, InputSpec.for_yolo(128), hyperparameters, seed)
    white_mask, boxes = pixels.min(axis=2) > 160, targets[:, 1:].round().astype(int)
    for x1, y1, x2, y2 in boxes:
        assert 0 <= x1 < x2 <= 128 and 0 <= y1 < y2 <= 128
        if min(x2 - x1, y2 - y1) > 12:
            assert white_mask[y1 + 3 : y2 - 3, x1 + 3 : x2 - 3].mean() > (0.2 if is_distorted else 0.99)
    for x1, y1, x2, y2 in boxes:
        white_mask[max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
    # The remaining white regions belong to dropped boxes, so each must touch the image border.
    _, components = cv2.connectedComponents(white_mask.astype(np.uint8))
    assert set(np.unique(components)) <= {0, *components[[0, -1]].ravel(), *components[:, [0, -1]].ravel()}


@pytest.mark.parametrize("mosaic", [0, 1])
def test_detection_augmentation_pads_with_pad_value(white_box_dataset, mosaic):
    hyperparameters = Hyperparameters(brightness=0, contrast=0, motion_blur=0, mosaic=mosaic)
    input_spec = InputSpec(Resize.LETTERBOX, 128, 128, pad_value=77)
    samples = np.stack([create_sample(white_box_dataset, input_spec, hyperparameters, seed)[0] for seed in range(8)])
    assert (samples == 77).mean() > 0.02 and (samples == 114).mean() < 0.002


@pytest.mark.parametrize("size", [(1, 1), (5000, 20), (20, 5000), (300, 200)])
@pytest.mark.parametrize(
    ("task", "input_spec"),
    [(Task.CLASSIFY, InputSpec(Resize.CROP, 32, 36)), (Task.DETECT, InputSpec.for_yolo(32))],
    ids=["classify", "detect"],
)
def test_sample_factory_accepts_extreme_image_sizes(tmp_path, size, task, input_spec):
    (tmp_path / "a.png").write_bytes(encode_image(create_noise(0, *size) // 8 + create_scene(0, 1, 1) // 8))
    dataset = Dataset(task, [tmp_path / "a.png"], [GroundTruth.from_boxes([Box(0, (0, 0, *size))])], None)
    pixels, _ = create_sample(dataset, input_spec, Hyperparameters())
    assert pixels.shape == (32, 32, 3)
    assert input_spec.resize == Resize.LETTERBOX or pixels.max() < 80  # a crop contains no padding

"""Each reference architecture overfits a few synthetic images, and `convert` accepts its checkpoint."""

import numpy as np
import pytest
import torch

import trtship
from tests.synthetic_images import SHAPE_CLASSES, create_shape_image, write_shape_dataset
from trtship.export.sources.registry import load_model

SHARED_AUGMENTATIONS = ("flip", "hue", "saturation", "rotation")
DETECTION_AUGMENTATIONS = ("mosaic", "scale", "translation", "perspective", "brightness", "contrast", "motion_blur")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def overfit_model(architecture, directory, image_count, **options):
    for split_name in ("train", "val"):
        write_shape_dataset(directory / "data" / split_name, range(image_count), boxes="yolo" in architecture)
    return trtship.train(architecture, directory / "data", directory / "model.ckpt", pretrained=False, **options)


def test_se_resnet50_overfits(tmp_path, device):
    overrides = dict.fromkeys((*SHARED_AUGMENTATIONS, "crop"), 0) | {"learning_rate": 1e-3}
    result = overfit_model("se-resnet50", tmp_path, 8, size=32, epochs=25, hyperparameters=overrides, device=device)
    assert result.scores == {"top-1": 100}
    loaded = load_model(result.checkpoint)
    assert (loaded.labels.names, loaded.preprocessing.shape) == (("blue", "red"), (3, 32, 32))


def overfit_detector(architecture, directory, learning_rate, **options):
    overrides = dict.fromkeys(SHARED_AUGMENTATIONS + DETECTION_AUGMENTATIONS, 0) | {"learning_rate": learning_rate}
    return overfit_model(architecture, directory, 4, hyperparameters=overrides, size=64, **options)


def test_yolov5n_overfits_and_bundle_reproduces_scores(tmp_path, device):
    result = overfit_detector("yolov5n", tmp_path, 1e-2, epochs=150, device=device)
    assert result.scores["mAP50"] > 80
    bundle_path = trtship.convert(result.checkpoint, tmp_path / "model.bundle").path
    metrics = trtship.evaluate(bundle_path, result.data, precision="fp32", device="cpu", exact=True).metrics
    assert {name: metrics[name] for name in result.scores} == pytest.approx(result.scores)
    pixels, class_index, expected_box = create_shape_image(1)
    detections = trtship.load(bundle_path, device="cpu").predict(pixels, confidence=0.01)
    assert detections.labels[0] == list(SHAPE_CLASSES)[class_index]
    assert np.abs(detections.xyxy[0] - expected_box).max() < 8


def test_swin_yolov5_overfits_and_loads_at_larger_size(tmp_path, device):
    result = overfit_detector("swin-yolov5", tmp_path, 5e-4, epochs=160, device=device)
    assert result.scores["mAP50"] > 80
    module = load_model(result.checkpoint, size=128).module  # the attention windows are larger at this size
    assert module(torch.zeros(1, 3, 128, 128))[0].shape == (1, 16, 16, 21)

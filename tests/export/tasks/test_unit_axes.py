import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trtship
from tests.export.modules import ConvThenFunction
from tests.onnx_text import create_text_model, run_each_image
from trtship.graphs.runner import GraphRunner

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
IMAGES = PIXELS.transpose(0, 3, 1, 2).astype(np.float32) / 255
OPTIONS = {"normalization": "unit", "resize": "squash"}


def convert_text_model(model, tmp_path, **options):
    onnx.save(model, tmp_path / "m.onnx")
    return trtship.convert(tmp_path / "m.onnx", tmp_path / "b", **OPTIONS | options)


@pytest.mark.parametrize(
    ("batch_size", "reshape", "class_count"),
    [
        ("N", "Identity(p)", 4),
        ("N", "Reshape(p, $[0,1,4])", 4),
        ("N", "Squeeze(p)", 4),
        (1, "Reshape(p, $[4])", 4),
        (1, "Reshape(p, $[4,1])", 4),
        (2, "Reshape(p, $[1,2,4])", 4),
        ("N", "Reshape(p, $[-1])", 1),
        (1, "Squeeze(p)", 1),
    ],
)
def test_onnx_classifier_with_unit_axes_gives_its_probabilities(batch_size, reshape, class_count, tmp_path):
    activation = "Softmax<axis=1>" if class_count > 1 else "Sigmoid"
    model = create_text_model(f"c = Conv(x, W) p = {activation}(c) y = {reshape}", batch_size, W=(class_count, 3, 8, 8))
    bundle = convert_text_model(model, tmp_path)
    assert bundle.manifest.description.task == ("classify" if class_count > 1 else "multi-label")
    expected = run_each_image(model, IMAGES, 1 if batch_size == "N" else batch_size)
    np.testing.assert_allclose(GraphRunner(bundle.read("model.onnx"))(IMAGES)[0], expected, atol=1e-5)
    with trtship.load(bundle.path, device="cpu", backend="onnxruntime") as loaded:
        result = loaded.predict(PIXELS[0], confidence=0)
    assert len(result.class_id) == class_count
    np.testing.assert_allclose(result.confidence, expected[0][result.class_id], atol=1e-5)


@pytest.mark.parametrize("shape", ["$[10,6]", "$[1,1,10,6]", "$[1,10,1,6]", "$[1,10,6,1]"])
def test_onnx_detector_with_unit_axes_gives_its_boxes(shape, tmp_path):
    rows = np.zeros((10, 6))
    rows[3] = [4, 5, 2, 4, 0, 0.9]
    body = f"m = ReduceMean<keepdims=0>(x) z = Sub(m, m) r = Add(R, z) y = Reshape(r, {shape})"
    options = {"task": "detect", "labels": ["fire", "smoke"], "box_format": "cxcywh"}
    bundle = convert_text_model(create_text_model(body, R=rows), tmp_path, **options)
    with trtship.load(bundle.path, device="cpu", backend="onnxruntime") as loaded:
        results = loaded.predict_batch(list(PIXELS))
    assert [(result.xyxy.tolist(), result.labels) for result in results] == [([[3, 3, 5, 7]], ["smoke"])] * 3


def test_raw_task_keeps_unit_axes(tmp_path):
    bundle = convert_text_model(create_text_model("y = Conv(x, W)", W=(4, 3, 8, 8)), tmp_path, task="raw")
    assert list(bundle.manifest.description.outputs.values()) == [(4, 1, 1)]


@pytest.mark.parametrize(
    "function", [lambda x: x, lambda x: nn.functional.linear(x.squeeze(), torch.eye(4).flip(0)).softmax(1)]
)
def test_module_with_unit_axes_is_correct_at_each_batch_size(function, tmp_path):
    module = ConvThenFunction(function, kernel_size=8)
    bundle = trtship.convert(module, tmp_path / "b", size=8, **OPTIONS)
    assert bundle.manifest.description.task == "classify"
    expected, runner = module(torch.from_numpy(IMAGES)).detach().reshape(3, 4), GraphRunner(bundle.read("model.onnx"))
    for batch_size in (1, 3):
        np.testing.assert_allclose(runner(IMAGES[:batch_size])[0], expected[:batch_size], atol=1e-5)

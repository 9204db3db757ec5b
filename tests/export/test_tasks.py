"""The multi-label and raw tasks, from export to evaluation."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import trtship
from tests import networks
from tests.synthetic_images import create_scene, write_images
from trtship.benchmarks.eager import EagerRunner
from trtship.runtime.imaging.preprocessing import create_input_tensor

IMAGE = create_scene(5)


def create_input_batch(bundle):
    return torch.from_numpy(create_input_tensor(IMAGE, bundle.manifest.description.preprocessing))


@pytest.mark.parametrize(("class_count", "has_sigmoid"), [(1, False), (8, True)])
def test_multi_label_scores_are_independent_sigmoids(tmp_path, class_count, has_sigmoid):
    module = networks.create_classifier()
    module.head = nn.Linear(32, class_count)
    nn.init.constant_(module.head.bias, 0.1)
    source, task = (nn.Sequential(module, nn.Sigmoid()), None) if has_sigmoid else (module, "multi-label")
    bundle = trtship.convert(source, tmp_path / "b", size=32, task=task, normalization="imagenet")
    expected = module(create_input_batch(bundle)).sigmoid()[0].detach()
    (eager_result,) = EagerRunner(source, bundle.manifest.description).predict_batch([IMAGE], top_k=1)
    for result in (trtship.load(bundle.path, device="cpu").predict(IMAGE, top_k=1), eager_result):
        assert len(result) == max((expected > 0.25).sum(), 1) > class_count // 2
        np.testing.assert_allclose(result.confidence, expected[result.class_id], atol=1e-3)


def test_multi_label_accuracy_check_uses_map_over_labels(tmp_path, images):
    options = {"size": 32, "task": "multi-label", "labels": networks.CLASSES, "normalization": "imagenet"}
    module, image_paths = networks.create_classifier(), sorted(write_images(tmp_path / "all", 40, 500).iterdir())
    spec = trtship.convert(module, tmp_path / "b", **options).manifest.description
    results = EagerRunner(module, spec).predict_batch(image_paths)
    probabilities = np.array([result.confidence[np.argsort(result.class_id)] for result in results])
    for image_path, is_positive in zip(image_paths, probabilities > np.median(probabilities, axis=0), strict=True):
        for name in np.array(networks.CLASSES)[is_positive].tolist() or ["None"]:
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(image_path, tmp_path / "data" / name / f"{name}{image_path.name}")
    evaluation = trtship.evaluate(tmp_path / "b", tmp_path / "data", precision="fp32", device="cpu")
    assert (evaluation.images, evaluation.metrics["mAP"]) == (40, pytest.approx(100))
    assert [class_report.objects for class_report in evaluation.classes] == [20] * 3
    check = trtship.calibrate(tmp_path / "b", images, data=tmp_path / "data").manifest.checks[-1]
    assert (check.metric, check.precision) == ("mAP", "int8") and 0 <= check.drop < 3 and 0 <= check.estimate < 3
    assert 0.9 < check.agreement <= 1
    (tmp_path / "data/fire").rename(tmp_path / "swap")
    (tmp_path / "data/None").rename(tmp_path / "data/fire")
    assert trtship.evaluate(tmp_path / "b", tmp_path / "data", device="cpu").metrics["mAP"] < 90


class NestedOutputModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.Conv2d(8, 4, 3))

    def forward(self, x):
        maps = self.body(x)
        return {"maps": maps, "more": [maps.mean((1, 2, 3)), (maps[:, 0] > -100).long()]}


def test_unrecognized_outputs_export_as_raw_tensors(tmp_path, images, cli, caplog):
    bundle = trtship.convert(
        NestedOutputModel(), tmp_path / "b", size=16, normalization="imagenet", calibration=images, target="sm86"
    )
    assert "raw tensors" in caplog.text and len(bundle.manifest.engines) == 2
    nested_outputs = NestedOutputModel()(create_input_batch(bundle))
    for backend in ("onnxruntime", "openvino"):
        with trtship.load(bundle.path, precision="fp32", backend=backend, device="cpu") as model:
            result, _ = model.predict_batch([IMAGE, create_scene(6)])
        for actual, expected in zip(result.outputs, (nested_outputs["maps"], *nested_outputs["more"]), strict=True):
            np.testing.assert_allclose(actual, expected[0].detach(), atol=1e-4)
    drops = [check.drop for check in bundle.manifest.checks]
    assert 0 < drops[0] < min(drops[1:]) < 5

    status, output, _ = cli("predict", bundle.path, images / "000.jpg")
    assert status == 0 and np.shape(json.loads(output)["tensors"][0]) == (4, 5, 5)
    assert cli("inspect", bundle.path)[0] == 0 and "INT8" in cli("diagnose", bundle.path, images / "000.jpg")[1]
    assert "cannot be drawn" in cli("predict", bundle.path, images, "--draw", tmp_path / "drawn")[2]
    assert "cannot be scored" in cli("evaluate", bundle.path, images)[2]
    with pytest.raises(trtship.BudgetError, match="was missed"):
        trtship.check(bundle.path, write_images(tmp_path / "more", 20, 100), max_drop=drops[0] * 2)

"""Backward compatibility with bundles that earlier releases wrote. The fixtures must never be regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import trtship
from tests.synthetic_images import create_scene
from trtship.bundle import Bundle

RELEASED_DIRECTORY = Path(__file__).with_name("released")


@pytest.mark.parametrize("version", ["0.1.0", "0.4.0"])
def test_released_bundle_verifies_and_reproduces_its_predictions(cli, version):
    path = RELEASED_DIRECTORY / version
    status, stdout, _ = cli("inspect", path, "--json")
    assert status == 0 and json.loads(stdout)["precisions"] == ["fp32", "fp16", "int8"]
    expected_predictions = json.loads((path / "answers.json").read_text())
    assert len(expected_predictions) == 5
    for configuration, (labels, scores) in expected_predictions.items():
        backend, precision = configuration.split()
        with trtship.load(path, backend=backend, precision=precision, device="cpu") as model:
            result = model.predict(create_scene(0), max_detections=3)
        assert result.labels[0] == labels[0]
        assert result.confidence.tolist() == pytest.approx(scores, abs=1e-4 if precision == "fp32" else 0.02)


def test_oldest_released_bundle_supports_calibrate_and_build(cli, images, tmp_path):
    path = shutil.copytree(RELEASED_DIRECTORY / "0.1.0", tmp_path / "b")
    assert cli("calibrate", path, images)[0] == cli("build", path, "--target", "rtx3080")[0] == 0
    assert (path / "answers.json").exists() and len(list(path.glob("engines/*.plan"))) == 2
    manifest = Bundle.open(path).manifest
    assert {manifest.get_bindings(engine.file).input.dtype for engine in manifest.engines} == {"float16"}

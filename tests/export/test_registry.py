"""Source selection in `load_model`."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch

from tests import networks
from trtship.errors import ExportError
from trtship.export.sources.registry import load_model


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("missing.onnx", None, "Model file not found"),
        ("missing.py:build", None, "Factory file not found"),
        ("model.engine", None, "unsupported file type"),
        ("model.onnx", "state.safetensors", "Omit --weights"),
        ("model.PT2", "state.safetensors", "Omit --weights"),
        ("state.safetensors", None, "weights but no architecture"),
        ("truncated.safetensors", None, "it is corrupt"),
        ("torchvision/resnet5O", None, "The nearest names are: resnet50"),
    ],
)
def test_load_model_rejects_invalid_source(tmp_path, monkeypatch, name, weights, message):
    monkeypatch.chdir(tmp_path)
    for filename in ("model.engine", "model.onnx", "model.PT2"):
        (tmp_path / filename).touch()
    content = safetensors.torch.save({"weight": torch.ones(4)})
    (tmp_path / "state.safetensors").write_bytes(content)
    (tmp_path / "truncated.safetensors").write_bytes(content[:20])
    with pytest.raises(ExportError, match=message):
        load_model(name, weights)


def test_existing_file_takes_precedence_over_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timm").mkdir()
    networks.save_as_yolov5({"model": networks.create_detector()}, tmp_path / "timm/resnet18")
    assert load_model("timm/resnet18").head == networks.HEAD


def test_registry_imports_hub_packages_lazily():
    script = "import sys, trtship.export.sources.registry; assert not {'timm', 'torchvision'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)

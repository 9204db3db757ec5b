import collections
import logging
import os
import pathlib
import sys

import pytest
import safetensors.torch
import torch

from tests import networks
from trtship.errors import ExportError
from trtship.export.sources.registry import load_model
from trtship.models import yolov5

EXPECTED_STATE = networks.create_classifier(1).state_dict()
OTHER_STATE = networks.create_classifier(2).state_dict()


class PickledWindowsPath:
    def __reduce__(self):
        return pathlib.WindowsPath, ("C:\\", "runs")


def add_key_prefix(prefix):
    return {prefix + key: value for key, value in EXPECTED_STATE.items()}


@pytest.mark.parametrize(
    ("checkpoint", "expected_log"),
    [
        (add_key_prefix("module."), "Removed the module."),
        (add_key_prefix("_orig_mod."), "Removed the module."),
        ({"state_dict": add_key_prefix("module._orig_mod."), "epoch": 3}, "raw weights"),
        ({"model": OTHER_STATE, "ema": EXPECTED_STATE}, "EMA weights"),
        ({"model": None, "ema": EXPECTED_STATE}, "EMA weights"),
        ({"model": EXPECTED_STATE, "ema": None}, "raw weights"),
        ({"model": {key: value.half() for key, value in EXPECTED_STATE.items()}}, "raw weights"),
        ({"model": EXPECTED_STATE, "save_dir": PickledWindowsPath()}, "raw weights"),
    ],
)
def test_load_model_reads_common_checkpoint_layouts(tmp_path, caplog, checkpoint, expected_log):
    torch.save(checkpoint, tmp_path / "last.pt")
    with caplog.at_level(logging.INFO, "trtship"):
        module = load_model(networks.create_classifier(), tmp_path / "last.pt").module
    torch.testing.assert_close(module.state_dict(), EXPECTED_STATE, atol=1e-3, rtol=0)
    assert expected_log in caplog.text


def test_load_model_reads_safetensors_weights(tmp_path):
    safetensors.torch.save_file(EXPECTED_STATE, tmp_path / "a.safetensors")
    torch.testing.assert_close(
        load_model(networks.create_classifier(), tmp_path / "a.safetensors").module.state_dict(), EXPECTED_STATE
    )


def test_load_model_reports_missing_key(tmp_path):
    torch.save({key: value for key, value in EXPECTED_STATE.items() if key != "shortcut.bias"}, tmp_path / "a.pt")
    with pytest.raises(ExportError, match=r"missing keys shortcut\.bias"):
        load_model(networks.create_classifier(), tmp_path / "a.pt")


def test_yolov5_checkpoint_does_not_import_models_package(tmp_path, monkeypatch):
    original, batch = networks.create_detector(), torch.rand(1, 3, 64, 64)
    expected = original(batch)
    path = networks.save_as_yolov5(
        {"model": networks.create_detector(objectness=5).half(), "ema": original}, tmp_path / "best.pt"
    )
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / "__init__.py").write_text("raise RuntimeError('imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    loaded = load_model(path)
    torch.testing.assert_close(loaded.module(batch), expected, atol=1e-3, rtol=0)
    assert (loaded.head, list(loaded.labels.names)) == (networks.HEAD, networks.CLASSES)
    assert "models" not in sys.modules


def test_unknown_global_is_rejected_without_execution(tmp_path):
    class MakedirsPayload:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "executed"),)

    torch.save({"model": MakedirsPayload()}, tmp_path / "a.pt")
    for arguments in ([tmp_path / "a.pt"], [networks.create_classifier(), tmp_path / "a.pt"]):
        with pytest.raises(ExportError, match=r"references os\.makedirs"):
            load_model(*arguments)
    assert not (tmp_path / "executed").exists()


def test_class_that_cannot_be_stubbed_is_reported(tmp_path):
    torch.save({"model": EXPECTED_STATE, "history": collections.deque([1])}, tmp_path / "a.pt")
    with pytest.raises(ExportError, match=r"references collections\.deque"):
        load_model(networks.create_classifier(), tmp_path / "a.pt")


def test_pickled_getattr_is_restricted_to_forward_fuse(tmp_path):
    class GetattrPayload:
        def __reduce__(self):
            return getattr, (torch.nn.ReLU(), "__class__")

    torch.save({"model": GetattrPayload()}, tmp_path / "a.pt")
    with pytest.raises(ExportError, match="references getattr"):
        load_model(tmp_path / "a.pt")


def test_focus_and_spp_match_reference_and_load_from_checkpoint(tmp_path):
    torch.manual_seed(0)
    focus, spp, x = yolov5.Focus(3, 8).eval(), yolov5.SPP(8, 8).eval(), torch.randn(2, 3, 32, 32)
    space_to_depth = torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], dim=1)
    torch.testing.assert_close(focus(x), focus.conv(space_to_depth))
    sppf = yolov5.SPPF(8, 8).eval()
    sppf.load_state_dict(spp.state_dict())
    torch.testing.assert_close(spp(focus(x)), sppf(focus(x)))

    model = networks.create_detector()
    model.model[0], model.model[9] = yolov5.Focus(3, 4), yolov5.SPP(64, 64)
    model.model[0].f = model.model[9].f = -1
    expected = networks.fit_batch_norms(model, 64)(x)
    loaded = load_model(networks.save_as_yolov5({"model": model}, tmp_path / "old.pt"))
    torch.testing.assert_close(loaded.module(x), expected, atol=1e-3, rtol=0)


def test_hub_architecture_infers_class_count_from_weights(tmp_path):
    import timm
    import torchvision

    for name, module, resize_to in (
        ("timm/resnet18.a1_in1k", timm.create_model("resnet18", num_classes=2), 235),
        ("torchvision/resnet18", torchvision.models.resnet18(num_classes=2), 256),
    ):
        torch.save(module.state_dict(), tmp_path / "a.pt")
        loaded = load_model(name, tmp_path / "a.pt")
        torch.testing.assert_close(loaded.module.fc.weight, module.fc.weight)
        assert (loaded.preprocessing.resize_to, loaded.labels) == (resize_to, None)

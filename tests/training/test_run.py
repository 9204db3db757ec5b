import json
import shlex

import pytest
import safetensors.torch
import torch

import trtship
from trtship.errors import ExportError
from trtship.export.sources.registry import load_model
from trtship.training.run import _resolve_torch_device

pytestmark = pytest.mark.usefixtures("tiny_architecture")


def test_cli_cross_validates_and_prints_valid_convert_command(cli, shape_dataset, tmp_path):
    options = ("--epochs", 1, "--folds", 4, "--device", "cpu")
    command = ("train", "Tiny", shape_dataset, "-o", tmp_path / "my model.pt", *options)
    status, stdout, _ = cli(*command, "--set", "learning-rate = 1e-2")
    assert status == 0 and "over 4 folds" in stdout
    assert cli("convert", *shlex.split(stdout.rpartition("trtship convert")[2]))[0] == 0
    report = json.loads(cli(*command, "--set", "learning_rate=0.01", "--json")[1])
    assert (report["training_images"], report["validation_images"], len(report["folds"])) == (15, 5, 4)
    evaluation = trtship.evaluate(tmp_path / "my model.bundle", report["data"], precision="fp32", device="cpu")
    assert (evaluation.images, evaluation.metrics["top-1"]) == (5, report["scores"]["top-1"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("resnet51", "Use one of: se-resnet50"),
        ("tiny --epochs 0", "--epochs must be from 1"),
        ("tiny --set mosaic=1", "no hyperparameter 'mosaic'"),
        ("tiny --set flip=nan", "flip must be from 0 to 1"),
        ("tiny --set flip", "must be NAME=NUMBER"),
        ("tiny --folds 3 --evolve 3", "cannot be combined with --folds"),
        ("tiny --folds 30", "too few distinct labelled images"),
        ("tiny --device cuda:99", "device 'cuda:99' is not available"),
        ("tiny --device cuda:0,cuda:1", "must be one device"),
        ("tiny --weights absent.pt", "Checkpoint not found: absent.pt"),
        ("tiny -o {dataset}/model", "read as part of the dataset"),
        ("yolov5n --size 100", "multiple of 32"),
        ("yolov5n", "no detection annotations"),
    ],
)
def test_cli_rejects_invalid_options_before_writing(cli, shape_dataset, tmp_path, arguments, message):
    architecture, *options = arguments.format(dataset=shape_dataset).split()
    status, _, stderr = cli("train", architecture, shape_dataset, "-o", tmp_path / "model", *options)
    assert status == 1 and message in stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("device", "gpu_count", "expected"),
    [("auto", 0, "cpu"), ("auto", 2, "cuda:0"), ("CPU", 2, "cpu"), ("cuda", 2, "cuda:0"), ("1", 2, "cuda:1")],
)
def test_resolve_torch_device_selects_requested_device(monkeypatch, device, gpu_count, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert _resolve_torch_device(device) == torch.device(expected)


def test_load_model_accepts_checkpoint_format_1_and_rejects_newer_or_corrupt_header(tiny_architecture, tmp_path):
    preprocessing = {"resize": "crop", "size": 32, "resize_to": 36, "interpolation": "bilinear"}
    preprocessing |= {"mean": [0.5, 0.5, 0.5], "std": [1, 1, 1]}
    header = {"format_version": 1, "architecture": "tiny", "labels": ["火", "b"], "preprocessing": preprocessing}

    def load_with_header(**overrides):
        state_dict = tiny_architecture.build("ab", 32).state_dict()
        safetensors.torch.save_file(state_dict, tmp_path / "model", {"trtship": json.dumps(header | overrides)})
        return load_model(tmp_path / "model")

    loaded = load_with_header()
    assert (loaded.labels.names, loaded.preprocessing.resize_to) == (("火", "b"), 36)
    for overrides, message in (({"format_version": 2}, "newer trtship"), ({"labels": 3}, "corrupt")):
        with pytest.raises(ExportError, match=message):
            load_with_header(**overrides)

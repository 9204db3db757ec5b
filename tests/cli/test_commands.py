"""The commands, run end to end on small bundles."""

import json

import pytest
import torch
from typer.main import get_command

from tests import networks
from trtship.cli import app


def test_export_calibrate_and_build_run_in_sequence(cli, tmp_path, images):
    (tmp_path / "net.py").write_text("from tests.networks import create_classifier")
    (tmp_path / "labels.txt").write_text("fire\nsmoke\n[bold]\x1b[2Jknife\n")
    path = tmp_path / "a b.bundle"
    export_options = ("--size", 32, "--normalization", "imagenet", "--labels", tmp_path / "labels.txt")
    assert cli("export", f"{tmp_path}/net.py:create_classifier", "-o", path, *export_options)[0] == 0
    assert cli("calibrate", path, images, "--count", 5, "--method", "MAX")[0] == 0
    status, stdout, stderr = cli("build", path, "--target", "rtx3080", "--max-batch", 2, "--json")
    contents = json.loads(stdout)
    assert status == 0 and "Built engines/int8.sm86" in stderr
    assert (contents["calibration"]["images"], contents["calibration"]["method"]) == (5, "max")
    assert contents["files"]["engines/int8.sm86.tensorrt_rtx.plan"]["engine"]["max_batch"] == 2
    assert r"fire; smoke; [bold]\x1b[2Jknife" in cli("inspect", path)[1]


def test_predict_writes_one_line_per_input_in_order(cli, detector_bundle, images, tmp_path):
    (html_path := tmp_path / "page.jpg").write_text("<html>")
    status, stdout, stderr = cli(
        "predict", detector_bundle, images / "005.jpg", html_path, images, "--max-detections", 2
    )
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert [row["source"] for row in rows] == [
        str(path) for path in (images / "005.jpg", html_path, *sorted(images.iterdir()))
    ]
    assert rows[1]["error"]["kind"] == "not_an_image"
    assert [list(box) for box in rows[0]["detections"]] == [["xyxy", "confidence", "class_id", "label"]] * 2
    assert status == 0 and "Running " in stderr and "1 of 34 inputs failed" in stderr


def test_predict_writes_to_the_output_file(cli, classifier_bundle, images, tmp_path):
    status, stdout, _ = cli("predict", classifier_bundle, images / "000.jpg", "-o", tmp_path / "out.jsonl")
    classes = json.loads((tmp_path / "out.jsonl").read_text())["classes"]
    assert (status, stdout) == (0, "") and sorted(row["label"] for row in classes) == sorted(networks.CLASSES)
    assert sum(row["confidence"] for row in classes) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert missing.pt -o copy.bundle", "Model file not found: missing.pt"),
        ("convert page.jpg -o copy.bundle", "is not a PyTorch checkpoint"),
        ("convert state.pt -o copy.bundle", "holds weights but no architecture"),
        ("convert timm/resnet5O -o copy.bundle", "The nearest names are: resnet50"),
        ("convert timm/resnet18 -o copy.bundle --calibration empty", "empty contains no images"),
        ("convert timm/resnet18 -o copy.bundle --target riva128", "Unknown target"),
        ("convert timm/resnet18 -o state.pt", "exists and is not a bundle"),
        ("calibrate copy.bundle empty", "empty contains no images"),
        ("calibrate copy.bundle .", "None of the 1 files"),
        ("calibrate copy.bundle nowhere", "Cannot read the directory nowhere"),
        ("calibrate copy.bundle empty --max-drop -1", "--max-drop must be from 0 to 100 points"),
        ("calibrate copy.bundle empty --max-drop nan", "--max-drop must be from 0 to 100 points"),
        ("calibrate copy.bundle empty --count 99999", "--count must be from 1 to 16384"),
        ("convert timm/resnet18 -o copy.bundle --max-drop 1", "Add --calibration or --data"),
        ("check copy.bundle", "Pass either a directory of images"),
        ("check copy.bundle --data empty", "contains no class directories"),
        ("evaluate copy.bundle empty --min-recall 90", "--min-recall must be greater than 0 and at most 1"),
        ("diagnose copy.bundle page.jpg", "Cannot decode the image page.jpg"),
        ("predict empty page.jpg", "is not a bundle"),
        ("predict copy.bundle missing.jpg", "1 unreadable"),
        ("predict copy.bundle empty", "contains no images"),
        ("predict copy.bundle -o page.jpg missing.jpg", "cannot replace page.jpg"),
        ("predict copy.bundle page.jpg --confidence 25", "a fraction from 0 to 1"),
        ("predict copy.bundle page.jpg -o /dev/full", "No space left"),
        ("bench copy.bundle --data nowhere", "The dataset nowhere does not exist"),
        ("bench copy.bundle --batch-size 0", "Batch sizes must be from 1"),
    ],
)
def test_invalid_input_logs_one_error_and_modifies_no_file(
    cli, bundle, tmp_path, monkeypatch, snapshot, command, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "page.jpg").write_text("<html>")
    torch.save({"weight": torch.ones(1)}, "state.pt")
    initial_files = snapshot(tmp_path)
    status, _, stderr = cli(*command.split())
    assert (status, stderr.count("error: ")) == (1, 1) and message in stderr.splitlines()[-1]
    assert snapshot(tmp_path) == initial_files


def test_inspect_reports_missing_file(cli, bundle):
    (bundle / "model.int8.onnx").unlink()
    status, stdout, stderr = cli("inspect", bundle)
    assert status == 1
    assert [line.split()[0] for line in stdout.splitlines() if "FAILED" in line] == ["model.int8.onnx"]
    assert "is missing. Copy the bundle again, or run: trtship calibrate" in stderr


def test_inspect_json_has_the_documented_keys(cli, classifier_bundle):
    contents = json.loads(cli("inspect", classifier_bundle, "--json")[1])
    assert " ".join(contents) == (
        "task source labels preprocessing outputs precisions omitted_precisions fp32_nodes "
        "default_precision defaults checks calibration files"
    )
    assert " ".join(contents["calibration"]) == "method forms seed images held_out skipped searched_on overlap"
    assert " ".join(contents["files"]["model.onnx"]).startswith("sha256 size made_from engine")
    assert contents["files"]["model.onnx"]["problem"] is None


def test_every_option_has_help_text():
    for name, command in get_command(app).commands.items():
        assert all(parameter.help for parameter in command.params), name

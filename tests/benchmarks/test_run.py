"""`trtship bench` from end to end."""

import json
import shutil

import torch

import trtship
from tests import networks


def write_model_labelled_coco_dataset(bundle_path, image_directory, output_directory):
    """Label 8 images with the FP32 model's top 3 boxes, so that equivalent backends get the same mAP."""
    paths = sorted(shutil.copytree(image_directory, output_directory / "images").iterdir())[:8]
    with trtship.load(bundle_path, precision="fp32", device="cpu", max_detections=3) as model:
        annotations = [
            {"image_id": path.name, "category_id": label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for path, detections in zip(paths, model.predict_batch(paths), strict=True)
            for label, (x1, y1, x2, y2) in zip(detections.labels, detections.xyxy.tolist(), strict=True)
        ]
    content = {
        "images": [{"id": path.name, "file_name": path.name} for path in paths],
        "categories": [{"id": name, "name": name} for name in networks.CLASSES],
        "annotations": annotations,
    }
    (output_directory / "labels.json").write_text(json.dumps(content))


def test_bench_reports_every_cpu_configuration_of_detector(cli, detector_bundle, images, tmp_path):
    write_model_labelled_coco_dataset(detector_bundle, images, tmp_path)
    json_path, html_path = tmp_path / "report.json", tmp_path / "report.html"
    options = ["--data", tmp_path, "--seconds", 0.02, "--batch-size", 9, "--device", "cpu"]
    status, stdout, _ = cli("bench", detector_bundle, *options, "-o", json_path, "--report", html_path)
    report = json.loads(json_path.read_text())
    rows = {f"{row['backend']} {row['precision']}": row for row in report["rows"]}
    assert status == 0 and all(name in stdout for name in rows)
    assert list(rows) == [
        *("pytorch fp32", "pytorch fp16", "openvino fp32", "openvino int8"),
        *("onnxruntime fp32", "onnxruntime fp16", "onnxruntime int8", "tensorrt int8"),
    ]
    remarks = {name: row["remark"] for name, row in rows.items() if row["remark"]}
    assert remarks == {"onnxruntime fp16": "emulated", "tensorrt int8": "simulated"}
    assert rows["tensorrt int8"]["end_to_end"] == {}
    openvino_row, eager_row = rows["openvino fp32"], rows["pytorch fp32"]
    assert eager_row["accuracy"] > 30 and abs(openvino_row["accuracy_change"]) < 0.1
    assert rows["openvino int8"]["accuracy_change"] == rows["openvino int8"]["accuracy"] - eager_row["accuracy"]
    assert list(openvino_row["end_to_end"]) == list(openvino_row["network"]) == ["1", "9"]
    assert 0 < openvino_row["memory"]["host_mib"] < eager_row["memory"]["host_mib"]
    assert "cores" in report["hardware"]["cpu"] and torch.__version__.startswith(report["versions"]["torch"])
    assert report["recommendation"]["headline"] in stdout
    html = html_path.read_text()
    assert "Mean of" in html and "data:image/jpeg" in html


def test_bench_exits_with_error_on_latency_regression(cli, classifier_bundle, tmp_path):
    command = ["bench", classifier_bundle, "--seconds", 0.01, "--batch-size", 1, "--device", "cpu", "--json"]
    baseline = json.loads(cli(*command)[1])
    for index, row in enumerate(baseline["rows"]):
        row["end_to_end"]["1"]["p50_ms"] = 1e-6 if index == 0 else 1e6
    (tmp_path / "baseline.json").write_text(json.dumps(baseline))
    status, stdout, stderr = cli(*command, "--baseline", tmp_path / "baseline.json")
    (regression,) = json.loads(stdout)["regressions"]
    assert status == 1 and regression in stderr and regression.startswith("openvino fp32: median latency")

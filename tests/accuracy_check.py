"""Accuracy on real weights and images. Each model is calibrated and evaluated on disjoint datasets."""

import json

import pytest

import trtship
from trtship.benchmarks.eager import EagerRunner
from trtship.evaluation.dataset_loading import read_dataset
from trtship.evaluation.inference import predict_all
from trtship.evaluation.scoring import SCORING_OPTIONS, compute_accuracy
from trtship.export.sources.registry import load_model
from trtship.graphs.simulation import create_simulated_model

pytestmark = pytest.mark.real_data

# In points. The INT8 tolerance is the accuracy budget plus the sampling error of the small datasets.
ACCURACY_TOLERANCE = {"fp32": 0.1, "fp16": 0.2, "int8": 0.8}
CPU_CONFIGURATIONS = [("openvino", "fp32"), ("openvino", "int8"), ("onnxruntime", "fp16"), ("onnxruntime", "int8")]


def measure_accuracy(model, dataset):
    return compute_accuracy(predict_all(model, dataset.images, SCORING_OPTIONS, ""), dataset)


def assert_accuracy_matches_eager(source, bundle, dataset_directory):
    spec = bundle.manifest.description
    dataset = read_dataset(dataset_directory, spec)
    eager_accuracy = measure_accuracy(EagerRunner(load_model(source).module, spec), dataset)
    for backend, precision in CPU_CONFIGURATIONS:
        with trtship.load(bundle.path, backend=backend, precision=precision, device="cpu") as model:
            assert measure_accuracy(model, dataset) == pytest.approx(
                eager_accuracy, abs=ACCURACY_TOLERANCE[precision] + 1e-9
            ), model
    simulated_model = create_simulated_model(bundle.read("model.int8.onnx"), spec)
    assert measure_accuracy(simulated_model, dataset) == pytest.approx(
        eager_accuracy, abs=ACCURACY_TOLERANCE["int8"] + 1e-9
    )
    assert bundle.read_calibration_record().graphs["tensorrt"].int8_share >= 0.85
    assert all(check.drop <= check.budget for check in bundle.manifest.checks)
    assert bundle.manifest.default_precision == "int8" and len(bundle.manifest.engines) == 1


def test_yolov5n_accuracy_matches_eager_pytorch(data, tmp_path):
    source = data / "weights/yolov5n.pt"
    bundle = trtship.convert(source, tmp_path / "b", calibration=data / "coco128/images/train2017", target="rtx2080ti")
    assert_accuracy_matches_eager(source, bundle, data / "coco")
    dataset = read_official_coco_subset(data, tmp_path, bundle)
    with trtship.load(bundle.path, precision="fp32", device="cpu") as model:
        assert measure_accuracy(model, dataset) == pytest.approx(30.2, abs=0.1)


def test_yolov8n_onnx_import_preserves_map(data, tmp_path):
    source, images = data / "weights/yolov8n_coco_dequantized.onnx", data / "coco128/images/train2017"
    bundle = trtship.convert(source, tmp_path / "b", calibration=images)
    dataset, accuracies = read_official_coco_subset(data, tmp_path, bundle), {}
    for precision in ("fp32", "int8"):
        with trtship.load(bundle.path, backend="openvino", precision=precision, exact=True) as model:
            accuracies[precision] = measure_accuracy(model, dataset)
    assert accuracies == {
        "fp32": pytest.approx(38.2, abs=0.1),
        "int8": pytest.approx(38.2, abs=ACCURACY_TOLERANCE["int8"]),
    }


def read_official_coco_subset(data, tmp_path, bundle):
    """Return the subset of the COCO images that has the official ground truth."""
    content = json.loads(next((data / "coco/annotations").glob("*.json")).read_text())
    images = [image for image in content["images"] if image["gt_source"] == "official"]
    image_ids = {image["id"] for image in images}
    annotations = [item for item in content["annotations"] if item["image_id"] in image_ids]
    (tmp_path / "official.json").write_text(json.dumps({**content, "images": images, "annotations": annotations}))
    (tmp_path / "images").symlink_to(data / "coco/val2017")
    assert len(images) == 158
    return read_dataset(tmp_path / "official.json", bundle.manifest.description)


def test_resnet50_accuracy_matches_eager_pytorch(data, tmp_path):
    source = "timm/resnet50.a1_in1k"
    bundle = trtship.convert(source, tmp_path / "b", calibration=data / "imagenet/calibration", target="rtx2080ti")
    assert_accuracy_matches_eager(source, bundle, data / "imagenet")

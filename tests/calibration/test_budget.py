"""The accuracy budget from end to end: layer exclusion, verdicts, and the resulting default precision."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trtship
from tests import networks
from tests.synthetic_images import create_scene, write_images, write_model_labelled_dataset
from trtship.bundle import Bundle, update_bundle
from trtship.evaluation.checks import validator
from trtship.evaluation.checks.backends import CheckedModel


class SensitiveLayerNetwork(nn.Module):
    """The layer `sensitive` ignores an outlier input channel, whose amax leaves the others few quantized values."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3)
        self.sensitive, self.last, self.head = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 32, 3), nn.Linear(32, 3)
        self.channel_gains = nn.Buffer(torch.tensor([60.0] + [1.0] * 15)[:, None, None])
        self.sensitive.weight.data[:, 0] = 0
        self.norm = nn.BatchNorm1d(32, affine=False, momentum=1.0)
        pixels = np.stack([create_scene(seed, 32, 32) for seed in range(32)])
        self.train()(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 64 - 2)

    def forward(self, x):
        x = torch.tanh(self.second(self.first(x).relu())) * self.channel_gains
        return 3 * self.head(self.norm(self.last(self.sensitive(x).relu()).relu().mean((2, 3))))


class FixedBoxDetector(nn.Module):
    """Outputs constant boxes, with scores that depend on the image."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(3, 1, 16, 16)
        self.boxes = nn.Buffer(torch.tensor([[x, y, 12.0, 12.0] for x in (16, 48) for y in (20, 26, 38, 44)] * 2))

    def forward(self, x):
        scores = (4 * self.conv(x)).flatten(1)[:, :, None].sigmoid()
        return torch.cat([self.boxes + 0 * scores, scores], dim=2)


@pytest.fixture(scope="module")
def original_sensitive_bundle(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("sensitive") / "bundle"
    return trtship.convert(
        SensitiveLayerNetwork(), output_directory, size=32, normalization="imagenet", labels=networks.CLASSES
    ).path


@pytest.fixture
def sensitive_bundle(original_sensitive_bundle, tmp_path):
    return shutil.copytree(original_sensitive_bundle, tmp_path / "sensitive.bundle")


@pytest.fixture(scope="module")
def calibration_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("calibration"), 128)


def test_calibrate_excludes_only_the_layer_that_exceeds_the_budget(sensitive_bundle, calibration_images):
    loose_bundle = trtship.calibrate(sensitive_bundle, calibration_images, max_drop=100)
    graph_records = loose_bundle.read_calibration_record().graphs
    assert [record.excluded_layers for record in graph_records.values()] == [()] * 3
    top_sensitivity = graph_records["tensorrt"].sensitivities[0]
    assert (top_sensitivity.layers, top_sensitivity.error_fraction) == (("sensitive",), pytest.approx(1, abs=0.2))

    strict_bundle = trtship.calibrate(sensitive_bundle, calibration_images, max_drop=1)
    tensorrt_record, checks = strict_bundle.read_calibration_record().graphs["tensorrt"], strict_bundle.manifest.checks
    assert tensorrt_record.excluded_layers == ("sensitive",) and tensorrt_record.int8_share > 0.9
    assert loose_bundle.manifest.checks[1].drop > 1 > checks[1].high
    assert [(check.verdict, check.images) for check in checks] == [("met", 32)] * 4
    assert [check.simulated for check in checks[2:]] == [False, False]
    assert checks[3].ran_on.startswith("openvino 20")


def test_labelled_check_excludes_calibration_images(sensitive_bundle, calibration_images, tmp_path, caplog):
    dataset_path = write_model_labelled_dataset(sensitive_bundle, tmp_path / "data", 200)
    shutil.copy(calibration_images / "000.jpg", next(dataset_path.iterdir()) / "duplicate.jpg")
    bundle = trtship.calibrate(sensitive_bundle, calibration_images, data=dataset_path, max_drop=20)
    for check in bundle.manifest.checks:
        assert (check.fp32, check.images, check.left_out, check.verdict) == (100, 200, 1, "met")
    assert bundle.read_calibration_record().duplicate_images == ("duplicate.jpg",) and "overlap" in caplog.text

    # Even with no changed prediction, 200 images bound the drop only to 1.5 points.
    with pytest.raises(trtship.BudgetError):
        trtship.check(sensitive_bundle, data=dataset_path, max_drop=1.2)
    fp16_check = Bundle.open(sensitive_bundle).manifest.checks[0]
    assert (fp16_check.drop, fp16_check.verdict, fp16_check.images_needed) == (0, "inconclusive", 313)


def test_underestimated_drop_repeats_search_with_half_of_labelled_images(
    sensitive_bundle, calibration_images, tmp_path, caplog
):
    """The labels are FP32's predictions, so every changed prediction is an error. The estimate discounts near ties."""
    dataset_path = write_model_labelled_dataset(sensitive_bundle, tmp_path / "data", 400)
    with caplog.at_level("INFO", "trtship"):
        bundle = trtship.calibrate(sensitive_bundle, calibration_images, data=dataset_path, max_drop=5)
    assert "Repeating the layer search with 200" in caplog.text
    assert "sensitive" in bundle.read_calibration_record().graphs["tensorrt"].excluded_layers
    assert [(check.images, check.refusal) for check in bundle.manifest.checks] == [(200, None)] * 4
    assert trtship.check(sensitive_bundle, data=dataset_path).manifest.checks[0].left_out == 200


def test_missed_budget_changes_default_and_fails_only_if_explicit(cli, sensitive_bundle, calibration_images, tmp_path):
    assert cli("calibrate", sensitive_bundle, calibration_images, "--max-drop", 100)[0] == 0
    assert trtship.load(sensitive_bundle, device="cpu").choice.precision == "int8"

    validation_images = write_images(tmp_path / "validation", 32, 500)
    status, stdout, stderr = cli("check", sensitive_bundle, validation_images, "--max-drop", 0.5, "--json")
    report = json.loads(stdout)
    assert status == 1 and "--max-drop 0.5 was missed" in stderr
    assert "INT8 is not the default on tensorrt: the accuracy drop is" in stderr
    assert (report["default_precision"], report["defaults"]["tensorrt"]) == ("fp16", "fp16")
    assert trtship.load(sensitive_bundle, device="cpu").choice.precision == "fp32"
    assert trtship.load(sensitive_bundle, precision="int8", device="cpu").choice.precision == "int8"

    status, stdout, stderr = cli("check", sensitive_bundle, validation_images)
    assert status == 0 and "missed" in stdout and "the budget is 0.5" in stderr


def test_infeasible_budget_fails_but_writes_bundle(cli, sensitive_bundle, calibration_images):
    status, stdout, stderr = cli("calibrate", sensitive_bundle, calibration_images, "--max-drop", 0)
    assert status == 1 and "--max-drop 0 was missed" in stderr and "missed" in stdout
    bundle = Bundle.open(sensitive_bundle)
    assert bundle.manifest.default_precision == "fp32"
    assert min(record.int8_share for record in bundle.read_calibration_record().graphs.values()) >= 0.5
    assert bundle.manifest.get_allowed_precisions("tensorrt", on_gpu=True) == ["fp32"]


@pytest.mark.parametrize(("factor", "reason"), [(0.5, "its scores are 50% of FP32's"), (0.92, "its recall is")])
def test_check_rejects_scaled_scores_despite_unchanged_map(tmp_path, images, factor, reason):
    bundle_path = tmp_path / "bundle"
    trtship.convert(
        FixedBoxDetector(),
        bundle_path,
        calibration=images,
        task="detect",
        box_format="cxcywh",
        size=64,
        normalization="unit",
        labels=["fire"],
    )
    dataset_path = write_model_labelled_dataset(bundle_path, tmp_path / "data", 60)
    model = onnx.load(bundle_path / "model.onnx")
    next(node for node in model.graph.node if "boxes" in node.output).output[0] = "unscaled"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1, 1, 1, 1, factor], np.float32), "factor"))
    model.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "factor"], ["boxes"]))
    with update_bundle(bundle_path) as writer:
        writer.add_file("model.int8.openvino.onnx", model.SerializeToString(), made_from="model.onnx")

    check = trtship.check(bundle_path, data=dataset_path, confidence=0.6 if factor > 0.5 else None).manifest.checks[-1]
    assert (check.drop, check.verdict) == (pytest.approx(0, abs=1e-6), "missed") and reason in check.refusal
    # Only OpenVINO's graph was modified, so the other backends still default to INT8.
    assert trtship.load(bundle_path, backend="openvino").choice.precision == "fp32"
    assert trtship.load(bundle_path, backend="onnxruntime", device="cpu").choice.precision == "int8"


def test_simulated_check_does_not_replace_native_check(bundle, tmp_path, monkeypatch):
    original_checks, load_bundle = Bundle.open(bundle).manifest.checks, validator.load_bundle_for_check

    def load_as_simulated(*arguments):
        return CheckedModel(load_bundle(*arguments).model, "simulator", simulated=True)

    monkeypatch.setattr(validator, "load_bundle_for_check", load_as_simulated)
    checks = trtship.check(bundle, write_images(tmp_path / "validation", 20, 500)).manifest.checks
    assert checks[2:] == original_checks[2:]
    assert [check.ran_on == "simulator" for check in checks] == [check.simulated for check in original_checks]


def test_convert_with_data_and_no_calibration_checks_fp16(classifier_bundle, tmp_path):
    dataset_path = write_model_labelled_dataset(classifier_bundle, tmp_path / "data", 20)
    bundle = trtship.convert(
        networks.create_classifier(),
        tmp_path / "bundle",
        data=dataset_path,
        size=32,
        normalization="imagenet",
        labels=networks.CLASSES,
    )
    assert [(check.precision, check.fp32, check.refusal) for check in bundle.manifest.checks] == [("fp16", 100, None)]


def test_check_accepts_release_0_1_bundle(cli, bundle, images):
    """Release 0.1 wrote no `checks` in the manifest, and fewer keys in calibration.json."""
    with update_bundle(bundle) as writer:
        record = json.loads(writer.read("calibration.json"))
        legacy_record = {key: record[key] for key in ("method", "forms", "images", "skipped")}
        for graph_record in legacy_record["forms"].values():
            del graph_record["float_layers"]
        writer.add_file("calibration.json", json.dumps(legacy_record).encode(), made_from="model.int8.onnx")
    manifest = json.loads((bundle / "manifest.json").read_text())
    del manifest["checks"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    assert "int8 on openvino" in cli("inspect", bundle)[1]
    assert trtship.load(bundle, device="cpu").choice.precision == "int8"
    assert trtship.check(bundle, images).manifest.checks[-1].left_out == 16


@pytest.mark.cuda
def test_checks_run_on_engines_when_gpu_is_available(classifier_bundle):
    assert not any(check.simulated for check in Bundle.open(classifier_bundle).manifest.checks)

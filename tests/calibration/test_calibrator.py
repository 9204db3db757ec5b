import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from onnxruntime import InferenceSession
from torch import nn

import trtship
from benchmarks.peers.int8.__main__ import parse_collection_seconds
from tests import networks
from tests.synthetic_images import create_scene, encode_image, write_images
from trtship.bundle import Bundle
from trtship.calibration import calibrator
from trtship.calibration.quantization import statistics
from trtship.errors import CalibrationError
from trtship.graphs.simulation import create_simulated_model
from trtship.runtime.backends.onnxruntime import create_cpu_session, create_session_options
from trtship.runtime.backends.openvino import OpenVinoGraph


class ConcatenatedOutputDetector(nn.Module):
    """Outputs one box in pixels and its score of about 0.9 in a single tensor.

    The score is computed from one channel of an activation whose other channel is scaled by `outlier_gain`.
    """

    def __init__(self, outlier_gain):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 2, 1), nn.Conv2d(2, 1, 1)
        self.first.weight.data = torch.tensor([outlier_gain / 3, 0.1]).reshape(2, 1, 1, 1).repeat(1, 3, 1, 1)
        self.first.bias.data = torch.tensor([0.0, 2.0])
        self.second.weight.data = torch.tensor([0.0, 3.0]).reshape(1, 2, 1, 1)
        self.second.bias.data.fill_(-3.6)

    def forward(self, x):
        score = self.second(nn.functional.silu(self.first(x))).mean((2, 3)).sigmoid()
        return torch.cat([score * torch.tensor([350, 350, 640, 640]), score], dim=1)[:, None]


def convert_detector(outlier_gain, output_directory, images):
    module = ConcatenatedOutputDetector(outlier_gain)
    return trtship.convert(
        module,
        output_directory,
        calibration=images,
        task="detect",
        box_format="cxcywh",
        size=640,
        normalization="unit",
        labels=["fire"],
        count=4,
    )


def test_int8_preserves_score_concatenated_with_box_coordinates(tmp_path, images):
    bundle = convert_detector(1, tmp_path / "bundle", images)
    models = [
        trtship.load(bundle.path, precision="int8", backend=backend, device="cpu")
        for backend in ("onnxruntime", "openvino")
    ]
    for model in (*models, create_simulated_model(bundle.read("model.int8.onnx"), bundle.manifest.description)):
        assert model.predict(create_scene(99)).confidence.tolist() == [pytest.approx(0.9, abs=0.02)]


def test_convert_rejects_low_agreement_and_writes_nothing(bundle, images, snapshot):
    original_files = snapshot(bundle.parent)
    with pytest.raises(
        CalibrationError, match=r"INT8 calibration failed: .* has 0% agreement with FP32.* first diverge at"
    ):
        convert_detector(4000, bundle, images)
    assert snapshot(bundle.parent) == original_files


def test_int8_is_not_default_without_detections_to_compare(bundle, images, tmp_path, caplog):
    assert Bundle.open(bundle).manifest.default_precision == "int8"
    detector = networks.create_detector(objectness=-20)
    manifest = trtship.convert(detector, tmp_path / "bundle", size=64, calibration=images).manifest
    assert manifest.default_precision == "fp16" and "detects nothing" in caplog.text


def test_int8_is_not_default_with_too_few_distinct_images(bundle, tmp_path, caplog):
    for copy_index in range(10):
        write_images(tmp_path / "images" / str(copy_index), 4)
    trtship.calibrate(bundle, tmp_path / "images")
    assert Bundle.open(bundle).manifest.default_precision == "fp16" and "no images were held out" in caplog.text


@pytest.mark.parametrize("model_type", ["classifier", "detector"])
def test_calibration_and_predict_use_identical_input_tensors(request, tmp_path, monkeypatch, model_type):
    bundle = shutil.copytree(request.getfixturevalue(f"{model_type}_bundle"), tmp_path / "bundle")
    (image_directory := tmp_path / "images").mkdir()
    # This JPEG is large enough to be decoded at a reduced scale.
    (image_directory / "a.jpg").write_bytes(encode_image(create_scene(0, 999, 803), "JPEG"))
    calibration_inputs, prediction_inputs = [], []
    create_quantizer, run_session = calibrator.Quantizer, InferenceSession.run

    def record_calibration_inputs(fp32_graph, spec, inputs, *arguments):
        calibration_inputs.extend(inputs[index] for index in range(len(inputs)))
        return create_quantizer(fp32_graph, spec, inputs, *arguments)

    def record_prediction_input(session, output_names, feed, *arguments):
        prediction_inputs.append(feed["images"])
        return run_session(session, output_names, feed, *arguments)

    monkeypatch.setattr(calibrator, "Quantizer", record_calibration_inputs)
    trtship.calibrate(bundle, image_directory)
    model = trtship.load(bundle, backend="onnxruntime", device="cpu")
    monkeypatch.setattr(InferenceSession, "run", record_prediction_input)
    model.predict(image_directory / "a.jpg")
    np.testing.assert_array_equal(calibration_inputs, prediction_inputs, strict=True)


@pytest.mark.parametrize(("model_type", "float_conv_count"), [("classifier", 0), ("detector", 3)])
def test_onnxruntime_fuses_convolutions_into_qlinearconv(request, tmp_path, model_type, float_conv_count):
    bundle_path, options = request.getfixturevalue(f"{model_type}_bundle"), create_session_options()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    create_cpu_session((bundle_path / "model.int8.onnxruntime.onnx").read_bytes(), options)
    fp32_counts, int8_counts = (
        Counter(node.op_type for node in onnx.load(path).graph.node)
        for path in (bundle_path / "model.onnx", options.optimized_model_filepath)
    )
    assert (int8_counts["QLinearConv"], int8_counts["Sigmoid"]) == (fp32_counts["Conv"] - float_conv_count, 0)


@pytest.mark.parametrize("model_type", ["classifier", "detector"])
@pytest.mark.parametrize(
    ("filename", "expected_precisions"), [("model.int8.openvino.onnx", {"u8", "i8"}), ("model.onnx", {"f32"})]
)
def test_openvino_runs_convolutions_in_graph_precision(request, model_type, filename, expected_precisions):
    bundle = Bundle.open(request.getfixturevalue(f"{model_type}_bundle"))
    graph = OpenVinoGraph(bundle.read(filename), bundle.manifest.description, exact=True)
    compiled_model = graph.compile_networks(bundle.manifest.description.input_shape[1:], 1)[0].compiled_model
    layers = [layer.get_rt_info() for layer in compiled_model.get_runtime_model().get_ops()]
    precisions = {
        layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) == "Convolution"
    }
    assert precisions and precisions <= expected_precisions


def test_calibrate_skips_and_records_invalid_files(bundle, tmp_path, caplog):
    image_directory = write_images(tmp_path / "images", 3)
    (image_directory / "page.jpg").write_text("<html>")
    record = trtship.calibrate(bundle, image_directory).read_calibration_record()
    assert sorted(record.images) == ["000.jpg", "001.jpg", "002.jpg"]
    assert record.skipped == {"page.jpg": "not_an_image"} and "page.jpg" in caplog.text


def test_peer_benchmark_parses_verbose_calibration_log(cli, bundle, tmp_path):
    status, _, stderr = cli("calibrate", bundle, write_images(tmp_path / "images", 3), "--verbose")
    assert status == 0 and parse_collection_seconds(stderr) >= 0


def test_calibrate_is_deterministic_and_depends_on_method_seed_and_images(bundle, images, tmp_path):
    original_graph = (bundle / "model.int8.onnx").read_bytes()
    image_directory = shutil.copytree(images, tmp_path / "images")

    def calibrate_graph(**options):
        return trtship.calibrate(bundle, image_directory, **options).read("model.int8.onnx")

    assert calibrate_graph() == original_graph
    assert calibrate_graph(method="max") != original_graph
    assert calibrate_graph(seed=1) != original_graph
    (image_directory / "000.jpg").write_bytes(encode_image(create_scene(500), "JPEG"))
    assert calibrate_graph() != original_graph


def test_calibrate_is_independent_of_file_order_and_thread_count(bundle, images, tmp_path, monkeypatch):
    original_graph = (bundle / "model.int8.onnx").read_bytes()
    (shuffled_directory := tmp_path / "images").mkdir()
    for index, path in zip(np.random.default_rng(0).permutation(32), sorted(images.iterdir()), strict=True):
        shutil.copy(path, shuffled_directory / f"{index}.jpg")
    monkeypatch.setattr(statistics, "parallel_map", map)
    assert trtship.calibrate(bundle, shuffled_directory).read("model.int8.onnx") == original_graph


def test_calibration_peak_memory_does_not_grow_with_image_count(tmp_path):
    """At 192x192, holding 512 float32 inputs would take 216 MiB, and holding their activations several GiB."""
    bundle_path = trtship.convert(
        networks.create_classifier(), tmp_path / "bundle", size=192, normalization="imagenet"
    ).path
    script = (
        "import sys, trtship; trtship.calibrate(*sys.argv[1:], count=512); "
        "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    )

    def measure_peak_memory(image_count):
        image_directory = write_images(tmp_path / str(image_count), image_count)
        return int(subprocess.check_output([sys.executable, "-c", script, bundle_path, image_directory]))

    baseline_kib = measure_peak_memory(32)
    assert measure_peak_memory(512 + 64) < 1.2 * baseline_kib
    assert len(Bundle.open(bundle_path).read_calibration_record().images) > 500

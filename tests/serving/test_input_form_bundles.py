"""Bundles with non-square, single-channel or BGR inputs give the source model's results through every interface."""

import json
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from msgspec.structs import replace
from PIL import Image
from scipy.special import softmax

import trtship
from tests.networks import GraphBuilder
from tests.serving.servers import ServerProcess
from tests.serving.test_triton_steps import assert_ensemble_matches_runtime, stub_python_backend  # noqa: F401
from tests.synthetic_images import create_scene, encode_image
from trtship.benchmarks.eager import EagerRunner
from trtship.bundle import Bundle, Precision
from trtship.bundle.store import update_bundle
from trtship.errors import UnavailableError

HEIGHT, WIDTH, CLASS_COUNT = 16, 24, 5
IMAGE = create_scene(0, 90, 120)


@dataclass
class ConvertedModel:
    bundle_path: Path
    session: onnxruntime.InferenceSession  # of the source file
    expected: np.ndarray  # the source file's probabilities for IMAGE


def convert_classifier(directory, images, expected_input, **options):
    """Convert a classifier that is sensitive to the position and the channel of every pixel."""
    graph, channels = GraphBuilder(), len(expected_input)
    features = graph.add("Flatten", graph.add("Relu", graph.add_conv("images", channels, 8, strides=[2, 2])))
    weights = graph.rng.normal(size=(2 * HEIGHT * WIDTH, CLASS_COUNT)) * 0.08
    model = onnx.load_from_string(graph.serialize(graph.add("Gemm", features, weights, np.zeros(CLASS_COUNT))))
    for dimension, length in zip(
        model.graph.input[0].type.tensor_type.shape.dim[1:], expected_input.shape, strict=True
    ):
        dimension.dim_value = length
    onnx.save(model, source_path := directory / "model.onnx")
    trtship.convert(source_path, directory / "forms.bundle", calibration=images, **options)
    session = onnxruntime.InferenceSession(source_path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"images": expected_input[None].astype(np.float32)})
    return ConvertedModel(directory / "forms.bundle", session, softmax(logits[0]))


@pytest.fixture(scope="module")
def luma_model(tmp_path_factory, images):
    luma = Image.fromarray(IMAGE).convert("L").resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR)
    expected_input = np.asarray(luma)[None] / 127.5 - 1
    directory = tmp_path_factory.mktemp("luma")
    return convert_classifier(directory, images, expected_input, resize="squash", normalization="symmetric")


@pytest.fixture(scope="module")
def bgr_model(tmp_path_factory, images):
    letterbox, mean, std = np.full((HEIGHT, WIDTH, 3), 30), (0.2, 0.4, 0.6), (0.5, 0.7, 0.9)
    letterbox[:, :12] = cv2.resize(IMAGE[..., ::-1], (12, HEIGHT))
    expected_input = ((letterbox / 255 - mean) / std).transpose(2, 0, 1)
    options = {"resize": "letterbox", "channel_order": "bgr", "pad_value": 30, "pad_align": "top-left"}
    return convert_classifier(tmp_path_factory.mktemp("bgr"), images, expected_input, mean=mean, std=std, **options)


@pytest.fixture(params=["luma_model", "bgr_model"])
def converted(request):
    return request.getfixturevalue(request.param)


def assert_probabilities_match(result, expected, tolerance=1e-4):
    np.testing.assert_allclose(result.confidence[np.argsort(result.class_id)], expected, atol=tolerance)


@pytest.mark.parametrize(
    ("backend", "precision", "tolerance"),
    [
        ("onnxruntime", "fp32", 1e-4),
        ("onnxruntime", "fp16", 2e-3),
        ("onnxruntime", "int8", 0.02),
        ("openvino", "fp32", 1e-4),
        ("openvino", "int8", 0.02),
    ],
)
def test_backend_matches_source_model(converted, backend, precision, tolerance):
    with trtship.load(converted.bundle_path, backend=backend, precision=precision, device="cpu") as model:
        model.warm_up()
        assert_probabilities_match(model.predict(IMAGE), converted.expected, tolerance)
        assert_probabilities_match(model.predict(IMAGE[..., ::-1], bgr=True), converted.expected, tolerance)


def test_eager_baseline_matches_source_model(converted):
    def run_module(batch):
        logits = torch.from_numpy(converted.session.run(None, {"images": batch.numpy()})[0])
        return logits[..., None, None]  # the baseline removes unit axes, as the export does

    runner = EagerRunner(run_module, Bundle.open(converted.bundle_path).manifest.description)
    assert_probabilities_match(runner.predict_batch([IMAGE])[0], converted.expected)


def test_server_matches_runtime(converted):
    with trtship.load(converted.bundle_path, precision="fp32", backend="onnxruntime") as model:
        expected = model.predict(IMAGE).to_dict()
    with ServerProcess(converted.bundle_path, "--precision", "fp32", "--backend", "onnxruntime") as server:
        response = server.send_request("/predict", encode_image(IMAGE)).json
    assert {key: response[key] for key in expected} == expected


def test_triton_steps_match_runtime(cli, converted, tmp_path):
    assert cli("triton", converted.bundle_path, "-o", tmp_path)[0] == 0
    assert_ensemble_matches_runtime(tmp_path, converted.bundle_path)
    channels = converted.session.get_inputs()[0].shape[1]
    assert f"dims: [{channels}, {HEIGHT}, {WIDTH}]" in (tmp_path / "forms_network/config.pbtxt").read_text()


def test_cascade_preprocesses_for_each_model(converted, detector_bundle):
    label = Bundle.open(converted.bundle_path).manifest.description.labels[2]
    with trtship.load(detector_bundle, precision="fp32") as detector:
        expected = detector.predict(IMAGE)
    screen = trtship.Screen(converted.bundle_path, label, 0)
    with trtship.load(detector_bundle, precision="fp32", screen=screen) as cascade:
        result = cascade.predict(IMAGE)
    assert result.screen.score == pytest.approx(converted.expected[2], abs=1e-4)
    np.testing.assert_array_equal(result.xyxy, expected.xyxy)


def test_inspect_shows_channels_and_padding(cli, luma_model, bgr_model):
    luma_output, bgr_output = (cli("inspect", model.bundle_path)[1] for model in (luma_model, bgr_model))
    assert "input        16x24, squash after bilinear resize to 16x24\nchannels     1, greyscale\nmean" in luma_output
    assert "channels     3, BGR\npadding      value 30, image aligned top-left\n" in bgr_output
    assert max(map(len, (luma_output + bgr_output).splitlines())) <= 100


def test_omitted_precision_is_reported_with_its_reason(cli, bundle):
    reason = "The FP16 graph differs from the source model by 12% in its first output. " * 2
    with update_bundle(bundle) as writer:
        writer.manifest = replace(writer.manifest, omitted_precisions={Precision.FP16: reason}, fp32_nodes=("a", "b"))
    output = cli("inspect", bundle)[1]
    assert f"fp16 omitted {reason}fp32 nodes 2 kept in FP32" in " ".join(output.split())
    assert max(map(len, output.splitlines())) <= 100
    assert json.loads(cli("inspect", bundle, "--json")[1])["omitted_precisions"] == {"fp16": reason}
    with pytest.raises(UnavailableError, match=r"precision=fp16 was omitted.*by 12%"):
        trtship.load(bundle, precision="fp16")

"""The ensemble's Python models on a stub of Triton's Python backend, and compatibility with release 0.5.0.

release_0_5_0/ holds files written by that release: the detector's repository without its ONNX graph, and a
trtship.json for each other type of head.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import onnxruntime
import pytest

import trtship
from tests.serving.clients import assert_tensors_match
from tests.synthetic_images import create_scene, encode_image
from trtship.serving.triton.configs import StepConfig

RELEASE_DIRECTORY = Path(__file__).with_name("release_0_5_0")
JPEGS = [encode_image(create_scene(seed, 90 + 40 * seed), "JPEG") for seed in range(3)]


class StubTritonError(Exception):
    INTERNAL, INVALID_ARG = "INTERNAL", "INVALID_ARG"


def create_stub_tensor(name, array):
    return SimpleNamespace(name=lambda: name, as_numpy=lambda: array)


@pytest.fixture(autouse=True)
def stub_python_backend(monkeypatch):
    module = SimpleNamespace(
        Tensor=create_stub_tensor,
        TritonError=StubTritonError,
        InferenceResponse=lambda tensors=(), error=None: SimpleNamespace(tensors=tensors, error=error),
    )
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", module)


def execute_step(model_directory, inputs, parameters):
    """Load `model_directory` as Triton does, and send it one request. Returns its outputs, or raises its error."""
    model = runpy.run_path(str(model_directory / "1/model.py"))["TritonPythonModel"]()
    model.initialize({"model_repository": str(model_directory), "model_version": "1"})
    tensors = [create_stub_tensor(name, array) for name, array in inputs.items()]
    (response,) = model.execute([SimpleNamespace(inputs=lambda: tensors, parameters=lambda: json.dumps(parameters))])
    if response.error:
        raise response.error
    return {tensor.name(): tensor.as_numpy() for tensor in response.tensors}


def assert_ensemble_matches_runtime(repository_path, bundle):
    session = onnxruntime.InferenceSession(bundle / "model.onnx", providers=["CPUExecutionProvider"])
    preprocessed = execute_step(repository_path / f"{bundle.stem}_preprocess", {"image": np.array(JPEGS, object)}, {})
    assert preprocessed["placement"].shape == (len(JPEGS), 6)
    arrays = session.run(None, {"images": preprocessed["images"]})
    inputs = {f"raw_{output.name}": array for output, array in zip(session.get_outputs(), arrays, strict=True)}
    inputs["placement"] = preprocessed["placement"]
    with trtship.load(bundle, backend="onnxruntime", precision="fp32", device="cpu", max_detections=9) as model:
        for options in ({}, {"max_detections": 2, "top_k": 2}):
            outputs = execute_step(repository_path / f"{bundle.stem}_postprocess", inputs, options)
            assert_tensors_match(outputs.get, model.predict_batch(JPEGS, **options))


@pytest.mark.parametrize("name", ["classifier", "detector"])
def test_steps_match_runtime(cli, request, name, tmp_path):
    bundle = request.getfixturevalue(f"{name}_bundle")
    assert cli("triton", bundle, "-o", tmp_path, "--max-detections", 9)[0] == 0
    assert_ensemble_matches_runtime(tmp_path, bundle)


@pytest.mark.parametrize(
    ("encoded_images", "expected_message"),
    [([JPEGS[0], b"<html>"], "Image 1, not_an_image"), ([JPEGS[0]] * 9, "from 1 to 8 images, got 9")],
)
def test_preprocess_returns_invalid_arg_for_invalid_request(encoded_images, expected_message):
    with pytest.raises(StubTritonError, match=f"{expected_message}.*INVALID_ARG"):
        execute_step(RELEASE_DIRECTORY / "models/detector_preprocess", {"image": np.array(encoded_images, object)}, {})


def test_release_0_5_0_repository_matches_runtime(detector_bundle):
    assert_ensemble_matches_runtime(RELEASE_DIRECTORY / "models", detector_bundle)


def test_release_0_5_0_step_config_parses_for_every_head():
    lines = (RELEASE_DIRECTORY / "trtship_json_by_head.jsonl").read_bytes().splitlines()
    specs = [msgspec.json.decode(line, type=StepConfig).spec for line in lines]
    assert [(spec.task, list(spec.outputs.values())) for spec in specs] == [
        ("classify", [(3,)]),
        ("multi-label", [(3,)]),
        ("raw", [(3,), (2, 4)]),
        ("detect", [(67, 12, 12), (67, 6, 6), (67, 3, 3)]),
        ("detect", [(7, 189)]),
    ]


def test_release_0_5_0_repository_is_overwritten_with_identical_model_configs(cli, detector_bundle, tmp_path):
    def read_configs_without_marker():
        return {path: path.read_text().splitlines()[1:] for path in repository_path.glob("*/config.pbtxt")}

    repository_path = shutil.copytree(RELEASE_DIRECTORY / "models", tmp_path / "models")
    expected = read_configs_without_marker()
    assert cli("triton", detector_bundle, "-o", repository_path)[0] == 0
    assert (repository_path / "detector_network/1/model.onnx").is_file()
    assert read_configs_without_marker() == expected and len(expected) == 4

"""`trtship triton`: the generated configs, backend selection, and the ensemble on a real Triton server."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress

import numpy as np
import onnx
import pytest
from google.protobuf import text_format
from tritonclient import http as triton
from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelInstanceGroup
from tritonclient.utils import InferenceServerException

import trtship
from tests.serving.clients import assert_tensors_match, create_image_input
from tests.serving.servers import ROOT, wait_until
from tests.synthetic_images import create_scene, encode_image
from trtship.bundle import Bundle, Engine, Precision
from trtship.bundle.store import update_bundle
from trtship.errors import OptionError, UnavailableError
from trtship.runtime.loading import LoadConfig
from trtship.serving.triton import repository

TRITON_VENV = ROOT / ".venv-peers/triton"
TRITON_PYTHON_VERSION = "3.12"  # the version in NVIDIA's containers
TRITON_SITE_PACKAGES = TRITON_VENV / f"lib/python{TRITON_PYTHON_VERSION}/site-packages"
JPEGS = [encode_image(create_scene(seed, 90 + 40 * seed), "JPEG") for seed in range(3)]

# The PyTriton wheel has no onnxruntime backend, so this Python model runs the same model.onnx with the same config.
ONNXRUNTIME_MODEL_PY = """
import json, onnxruntime, triton_python_backend_utils as triton

class TritonPythonModel:
    def initialize(self, arguments):
        self.session = onnxruntime.InferenceSession(arguments["model_repository"] + "/1/model.onnx")
        self.output_names = [output["name"] for output in json.loads(arguments["model_config"])["output"]]

    def execute(self, requests):
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        outputs = [self.session.run(self.output_names, feed) for feed in feeds]
        return [triton.InferenceResponse(list(map(triton.Tensor, self.output_names, arrays))) for arrays in outputs]
"""


def read_model_configs(repository_path):
    return {
        path.parent.name: text_format.Parse(path.read_text(), ModelConfig())
        for path in repository_path.glob("*/*.pbtxt")
    }


@pytest.mark.parametrize("name", ["classifier", "detector"])
def test_configs_parse_with_triton_schema_and_match_onnx_graph(cli, request, name, tmp_path):
    assert cli("triton", request.getfixturevalue(f"{name}_bundle"), "-o", tmp_path)[0] == 0
    configs = read_model_configs(tmp_path)
    assert all(config.name == directory_name for directory_name, config in configs.items()) and len(configs) == 4
    graph, network = onnx.load(tmp_path / f"{name}_network/1/model.onnx").graph, configs[f"{name}_network"]
    assert {tensor.name: tensor.dims for tensor in (*network.input, *network.output)} == {
        tensor.name: [axis.dim_value for axis in tensor.type.tensor_type.shape.dim[1:]]
        for tensor in (*graph.input, *graph.output)
    }
    available_tensors = {"image"}
    for step in configs[name].ensemble_scheduling.step:
        assert set(step.input_map) == {tensor.name for tensor in configs[step.model_name].input}
        assert set(step.input_map.values()) <= available_tensors
        available_tensors |= set(step.output_map.values())
    assert {tensor.name for tensor in configs[name].output} <= available_tensors


def test_engines_are_keyed_by_compute_capability_and_require_float32_io(cli, bundle, tmp_path):
    repository_path = tmp_path / "models"
    with update_bundle(bundle) as writer:
        for library, sm in (("tensorrt_rtx", 86), ("tensorrt", 75), ("tensorrt", 89)):
            engine = Engine(Precision.FP16, library, "10.13", sm, 4)
            writer.add_file(engine.file, b"%d" % sm, made_from="model.fp16.onnx", engine=engine)
    assert cli("triton", bundle, "-o", repository_path, "--device", "cuda:1")[0] == 0
    network = read_model_configs(repository_path)["copy_network"]
    plans = {
        capability: (repository_path / "copy_network/1" / filename).read_bytes()
        for capability, filename in network.cc_model_filenames.items()
    }
    assert (network.backend, network.max_batch_size, plans) == ("tensorrt", 4, {"7.5": b"75", "8.9": b"89"})
    assert network.instance_group == [ModelInstanceGroup(kind="KIND_GPU", gpus=[1])]
    with update_bundle(bundle) as writer:
        writer.update_record(engine.file, bindings=writer.manifest.get_bindings("model.fp16.engine.onnx"))
    status, _, stderr = cli("triton", bundle, "-o", repository_path)
    assert status == 1 and "--float32-io" in stderr


@pytest.mark.parametrize(
    ("device", "precision", "expected"),
    [
        ("auto", "auto", ("fp32", None, ())),
        ("auto", "fp16", ("fp16", "KIND_GPU", ())),
        ("cpu", "auto", ("fp32", "KIND_CPU", ())),
        ("cuda", "auto", ("fp16", "KIND_GPU", (0,))),
        ("cuda:all", "auto", ("fp16", "KIND_GPU", ())),
        ("cuda:1,cuda:3", "fp32", ("fp32", "KIND_GPU", (1, 3))),
    ],
)
def test_select_network_uses_onnxruntime_without_engines(classifier_bundle, device, precision, expected):
    config = LoadConfig(classifier_bundle, precision=precision, device=device)
    network = repository.select_network(Bundle.open(classifier_bundle), config)
    assert network.backend == "onnxruntime"
    assert (network.precision, network.instance_kind, network.gpus) == expected


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({"backend": "openvino"}, OptionError, "trtship serve"),
        ({"backend": "tensorrt"}, UnavailableError, "--backend tensorrt requires a GPU and an engine"),
        ({"precision": "fp16", "device": "cpu"}, UnavailableError, "--precision fp16 requires a GPU"),
    ],
)
def test_select_network_rejects_unsupported_options(classifier_bundle, options, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        repository.select_network(Bundle.open(classifier_bundle), LoadConfig(classifier_bundle, **options))


def test_failed_command_leaves_repository_unchanged(cli, bundle, tmp_path, snapshot):
    repository_path = tmp_path / "models"
    (repository_path / "copy_network").mkdir(parents=True)
    (repository_path / "copy_network/config.pbtxt").write_text("# a third-party model")
    expected = snapshot(repository_path)
    for flags, expected_message in (([], "not written by trtship"), (["--precision", "int8"], "trtship build")):
        status, _, stderr = cli("triton", bundle, "-o", repository_path, *flags)
        assert status == 1 and expected_message in stderr and snapshot(repository_path) == expected
    assert [cli("triton", bundle, "-o", repository_path, "--name", "other")[0] for _ in range(2)] == [0, 0]


@pytest.fixture
def triton_client(cli, classifier_bundle, detector_bundle, tmp_path, monkeypatch):
    """A client of a real Triton server that has loaded the classifier's and the detector's ensembles."""
    triton_directory, repository_path = TRITON_SITE_PACKAGES / "pytriton/tritonserver", tmp_path / "models"
    if not triton_directory.is_dir():
        pytest.skip("needs Triton: run make test-triton")
    monkeypatch.setattr(repository, "_PYTHON_INSTANCE_COUNT", 1)
    for bundle in (classifier_bundle, detector_bundle):
        assert cli("triton", bundle, "-o", repository_path, "--device", "cpu", "--max-detections", 9)[0] == 0
    for config_path in repository_path.glob("*_network/config.pbtxt"):
        config_path.write_text(config_path.read_text().replace('"onnxruntime"', '"python"'))
        (config_path.parent / "1/model.py").write_text(ONNXRUNTIME_MODEL_PY)
    backend_directory = shutil.copytree(triton_directory / "backends/python", tmp_path / "backends/python")
    stub_directory = triton_directory / "python_backend_stubs" / TRITON_PYTHON_VERSION
    shutil.copytree(stub_directory, backend_directory, dirs_exist_ok=True)
    server_path = triton_directory / "bin/tritonserver"
    for executable in (server_path, backend_directory / "triton_python_backend_stub"):
        executable.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as placeholder_socket:
        port = placeholder_socket.getsockname()[1]
    network_flags = f"--http-address 127.0.0.1 --http-port {port} --allow-grpc false --allow-metrics false".split()
    directory_flags = ["--model-repository", repository_path, "--backend-directory", backend_directory.parent]
    libpython_directory = (TRITON_VENV / "bin/python").resolve().parents[1] / "lib"
    environment = os.environ | {
        # The Python backend imports from the site-packages of the first python3 on PATH, and from its cwd.
        "PATH": f"{TRITON_VENV / 'bin'}:{os.defpath}",
        "LD_LIBRARY_PATH": f"{libpython_directory}:{TRITON_SITE_PACKAGES / 'nvidia_pytriton.libs'}",
    }
    with (
        subprocess.Popen([server_path, *network_flags, *directory_flags], env=environment, cwd=ROOT) as server,
        triton.InferenceServerClient(f"127.0.0.1:{port}") as client,
    ):

        def is_server_ready():
            assert server.poll() is None
            with suppress(OSError):
                return client.is_server_ready()

        try:
            wait_until(is_server_ready)
            yield client
        finally:
            server.terminate()


def test_ensembles_match_runtime_on_real_triton(triton_client, classifier_bundle, detector_bundle):
    for bundle in (classifier_bundle, detector_bundle):
        with trtship.load(bundle, backend="onnxruntime", precision="fp32", device="cpu", max_detections=9) as model:
            for options in ({}, {"max_detections": 2, "top_k": 2}):
                response = triton_client.infer(bundle.stem, [create_image_input(JPEGS)], parameters=options)
                assert_tensors_match(response.as_numpy, model.predict_batch(JPEGS, **options))
    response = triton_client.infer("detector", [create_image_input(JPEGS)], parameters={"confidence": "1.0"})
    assert np.array_equal(response.as_numpy("count"), [0, 0, 0])
    with pytest.raises(InferenceServerException, match="Image 1, not_an_image"):
        triton_client.infer("detector", [create_image_input([JPEGS[0], b"<html>"])])

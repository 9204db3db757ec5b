import math

import numpy as np
import onnx
import pytest

import trtship
from tests.onnx_text import create_text_model
from trtship.bundle import Bundle
from trtship.errors import UnavailableError
from trtship.export.fp16_conversion import search_fp32_nodes
from trtship.graphs.editing import FLOAT16, FLOAT32, parse_model

# FP16 has a resolution of 1 at 2000, so adding and subtracting that offset destroys the activation.
CANCELLATION = "[offset] a = Conv(x, W, O) [restore] b = Conv<group=4>(a, I, N)"
WEIGHTS = {"W": (4, 3, 3, 3), "O": [2000] * 4, "I": np.ones((4, 1, 1, 1)), "N": [-2000] * 4, "H": (3, 4, 6, 6)}


def convert_body(body, tmp_path, **options):
    onnx.save(create_text_model(body, "N", M=(144, 3), **WEIGHTS), tmp_path / "m.onnx")
    return trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit", **options)


@pytest.mark.parametrize("culprits", [{"0"}, {"499"}, {"17", "18"}, {"3", "250", "251", "480"}])
def test_search_keeps_culprits_in_fp32_within_trial_limit(culprits):
    trials = []

    def measure_error(fp32_nodes):
        trials.append(fp32_nodes)
        return 0.001 if culprits <= set(fp32_nodes) else math.inf

    result = set(search_fp32_nodes([str(index) for index in range(500)], measure_error))
    assert len(trials) <= 33 and culprits <= result
    assert result == culprits or (len(culprits) > 2 and len(result) < 50)


def test_layers_that_fail_parity_stay_in_fp32_in_fp16_and_int8_graphs(tmp_path, images):
    body = f"{CANCELLATION} [head] h = Conv(b, H) y = Flatten(h)"
    bundle = convert_body(body, tmp_path, calibration=images)
    assert bundle.manifest.fp32_nodes == ("offset", "restore")
    for filename in ("model.fp16.onnx", "model.int8.onnx"):
        nodes = parse_model(bundle.read(filename)).graph
        types = {node.name: node.outputs[0].dtype for node in nodes if node.op_type == "Conv"}
        assert types == {"offset": FLOAT32, "restore": FLOAT32, "head": FLOAT16}


def test_commands_work_on_bundle_that_omits_fp16(tmp_path, images, cli):
    bundle = convert_body(f"{CANCELLATION} p = GlobalMaxPool(b) y = Flatten(p)", tmp_path)
    manifest, path = bundle.manifest, bundle.path
    assert manifest.precisions == ["fp32"] and "differs from m.onnx" in manifest.omitted_precisions["fp16"]
    assert manifest.get_allowed_precisions("tensorrt", on_gpu=True) == ["fp32"]
    with pytest.raises(UnavailableError, match=r"precision=fp16 was omitted.* differs from m\.onnx.* --precision fp32"):
        trtship.load(path, precision="fp16")
    assert "was omitted" in cli("build", path, "--target", "sm75", "--precision", "fp16")[2]
    for arguments in (
        ("build", path, "--target", "sm75"),
        ("check", path, images),
        ("diagnose", path),
        ("calibrate", path, images),
        ("triton", path, "-o", tmp_path / "repository"),
    ):
        status, _, stderr = cli(*arguments)
        assert status == 0, stderr
    assert [engine.precision for engine in Bundle.open(path).manifest.engines] == ["fp32"]


@pytest.mark.parametrize(
    ("body", "precision"),
    [
        ("c = Conv(x, W) s = Mul(c, c) f = Flatten(s) y = MatMul(f, M)", "fp16"),
        ("c = Conv(x, W) s = Mul(c, c) m = MatMul(s, c) f = Flatten(m) y = Gemm(f, M)", "fp16"),
        (f"{CANCELLATION} s = Mul(b, b) f = Flatten(s) y = MatMul(f, M)", "fp32"),
    ],
)
def test_graph_with_fp32_gemm_gets_turing_engine(body, precision, tmp_path):
    manifest = convert_body(body, tmp_path, target="rtx2080ti").manifest
    assert [engine.precision for engine in manifest.engines] == [precision]
    assert f"model.{precision}.no_fp32_gemm.onnx" in manifest.files


def test_remedy_for_fp32_gemm_on_turing_names_other_backends(tmp_path, cli):
    bundle = convert_body("c = Conv(x, W) f = Flatten(c) y = MatMul(f, M)", tmp_path)
    status, _, stderr = cli("build", bundle.path, "--target", "sm75", "--precision", "fp32")
    assert status == 1 and "onnxruntime backend" in stderr and "--max-batch" not in stderr


def test_tiny_batch_norm_mean_keeps_next_layer_in_fp16(tmp_path):
    body = "c = Conv(x, W) n = BatchNormalization(c, G, G, E, G) f = Flatten(n) y = MatMul(f, M)"
    onnx.save(create_text_model(body, W=(4, 3, 3, 3), G=[1] * 4, E=[3e-9] * 4, M=(144, 3)), tmp_path / "m.onnx")
    bundle = trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit")
    nodes = parse_model(bundle.read("model.fp16.onnx")).graph
    assert [node.outputs[0].dtype for node in nodes if node.op_type == "MatMul"] == [FLOAT16]

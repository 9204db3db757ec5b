import numpy as np
import pytest

from tests.onnx_text import create_text_model, run_each_image
from trtship.graphs.editing import parse_model, rename_value, serialize_model
from trtship.graphs.fp32_gemm import replace_fp32_gemms
from trtship.graphs.runner import GraphRunner

IMAGES = np.random.default_rng(0).normal(size=(3, 3, 8, 8)).astype(np.float32)
WEIGHTS = {"W": (5, 192), "U": (192, 5), "C": (5,), "M": (8, 6), "V": (8,)}


@pytest.mark.parametrize(
    "body",
    [
        "f = Flatten(x) y = Gemm<transB=1, alpha=2.0, beta=0.5>(f, W, C)",
        "f = Flatten(x) t = Transpose(f) y = Gemm<transA=1>(t, U)",
        "f = Flatten(x) r = Relu(W) y = Gemm<transB=1>(f, r)",
        "y = MatMul(x, M)",
        "y = MatMul(x, V)",
        "y = MatMul(V, x)",
        "r = Relu(x) y = MatMul(x, r)",
        'y = Einsum<equation="nchw,wk->nkch">(x, M)',
    ],
)
def test_replaced_gemm_has_same_outputs(body):
    source = create_text_model(body, "N", **WEIGHTS)
    model = parse_model(source.SerializeToString())
    rename_value(model, model.graph.inputs[0], "images")
    assert replace_fp32_gemms(model, (3, 8, 8))
    assert not {"Gemm", "MatMul", "Einsum"} & {node.op_type for node in model.graph}
    actual = GraphRunner(serialize_model(model))(IMAGES)[0]
    np.testing.assert_allclose(actual.reshape(3, -1), run_each_image(source, IMAGES), atol=1e-4)

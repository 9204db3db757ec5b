"""ONNX files whose input is not float32 NCHW with three channels and a static square size."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from scipy.special import softmax

import trtship
from tests.export.preprocessing.onnx_classifier import infer_input_spec, write_classifier, write_graph
from tests.networks import GraphBuilder
from tests.synthetic_images import create_noise
from trtship.errors import ExportError
from trtship.export.sources.onnx_input import prepare_image_input
from trtship.graphs.editing import parse_model, serialize_model

PIXELS = create_noise(0, 12, 8)
RGB = PIXELS.transpose(2, 0, 1)[None]


def cast_to_float(builder, name):
    return builder.add("Cast", name, to=TensorProto.FLOAT)


def transpose_to_nchw(builder, name):
    return builder.add("Transpose", name, perm=[0, 3, 1, 2])


def add_scale_and_transpose(builder, name):
    return transpose_to_nchw(builder, builder.add("Mul", name, [1.0, 0.5, 2.0]))


def add_transpose_and_cast(builder, name):
    return cast_to_float(builder, transpose_to_nchw(builder, name))


def subtract_as_integer(builder, name):
    return cast_to_float(builder, builder.add("Sub", name, np.int32(128)))


def dequantize_input(builder, name):
    return builder.add("DequantizeLinear", name, 1 / 128, np.uint8(128))


def add_batch_axis(builder, name):
    return builder.add("Unsqueeze", name, [0])


# The declared shape, the dtype, the nodes before the convolution, and the tensor that the file itself takes.
INPUT_FORMS = {
    "grey": ((1, 1, 8, 12), "float32", None, RGB[:, :1] / 255),
    "grey-nhwc": (("n", 8, 12, 1), "float32", transpose_to_nchw, PIXELS[None, ..., :1] / 255),
    "grey-nhw": (("n", 8, 12), "float32", lambda builder, name: builder.add("Unsqueeze", name, [1]), RGB[:, 0] / 255),
    "chw": ((3, 8, 12), "float32", add_batch_axis, RGB[0] / 255),
    "hwc": ((8, 12, 3), "uint8", lambda *args: add_transpose_and_cast(args[0], add_batch_axis(*args)), PIXELS),
    "nhwc": ((1, 8, 12, 3), "float32", add_scale_and_transpose, PIXELS[None] / 255),
    "float16": ((1, 3, 8, 12), "float16", None, RGB / 255),
    "float16-boundary": ((1, 3, 8, 12), "float16", cast_to_float, RGB / 255),
    "float64": ((1, 3, 8, 12), "float64", None, RGB / 255),
    "uint8-nhwc": (("n", 8, 12, 3), "uint8", add_transpose_and_cast, PIXELS[None]),
    "uint8-dequantized": ((1, 3, 8, 12), "uint8", dequantize_input, RGB),
    "int32": ((1, 3, 8, 12), "int32", subtract_as_integer, RGB),
    "minus-one": ((-1, 3, -1, -1), "float32", None, RGB / 255),
    "zero": ((0, 3, 0, 0), "float32", None, RGB / 255),
    "symbolic-grey": (("n", "c", "h", "w"), "float32", None, RGB[:, :1] / 255),
    "symbolic-nhwc": (("n", "h", "w", "c"), "float32", transpose_to_nchw, PIXELS[None] / 255),
    "static-height": (("n", "c", 8, "w"), "float32", None, RGB / 255),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_bundle_reproduces_probabilities_of_file(tmp_path, form):
    shape, dtype, stem, tensor = INPUT_FORMS[form]
    channels, gain = 1 if "grey" in form else 3, 1 / 255 if "int" in dtype and stem is not dequantize_input else 1
    path = write_classifier(tmp_path / "m.onnx", shape, dtype, stem=stem, channels=channels, gain=gain)
    expected = softmax(ReferenceEvaluator(str(path)).run(None, {"input": tensor.astype(dtype)})[0][0].astype(float))
    bundle = trtship.convert(path, tmp_path / "b", size="8x12", normalization="unit")
    graph = onnx.shape_inference.infer_shapes(onnx.load(bundle.path / "model.onnx")).graph
    assert bundle.manifest.description.input_shape == (channels, 8, 12)
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)} <= {
        TensorProto.FLOAT,
        TensorProto.INT32,
        TensorProto.INT64,
    }
    with trtship.load(bundle.path, precision="fp32", backend="onnxruntime", device="cpu") as model:
        for result in model.predict_batch([PIXELS if channels == 3 else PIXELS[..., [0, 0, 0]]] * 2):
            np.testing.assert_allclose(result.confidence, expected[result.class_id], atol=2e-3)


def test_inverse_transpose_and_cast_are_removed(tmp_path):
    path = write_classifier(tmp_path / "m.onnx", (1, 8, 8, 3), "uint8", stem=add_transpose_and_cast, gain=1 / 255)
    bundle = trtship.convert(path, tmp_path / "b")
    assert onnx.load(bundle.path / "model.onnx").graph.node[0].op_type == "Conv"
    assert bundle.manifest.description.preprocessing.std == (1 / 255,) * 3


@pytest.mark.parametrize(("dtype", "stem"), [("float16", None), ("uint8", cast_to_float)])
def test_adapting_clone_leaves_original_unchanged(tmp_path, dtype, stem):
    path = write_classifier(tmp_path / "m.onnx", dtype=dtype, stem=stem)
    model = parse_model(path.read_bytes())
    content = serialize_model(model)
    assert prepare_image_input(model.clone(), path) == (1, 8)
    assert serialize_model(model) == content


def test_normalization_must_fit_integer_input(tmp_path):
    path = write_classifier(tmp_path / "m.onnx", dtype="uint8", stem=cast_to_float)
    with pytest.raises(ExportError, match=r"input is uint8, but .* from -2.12 to 2.64.* --normalization none"):
        infer_input_spec(path, tmp_path, normalization="imagenet")
    path = write_classifier(tmp_path / "m.onnx", dtype="int8", stem=cast_to_float)
    with pytest.raises(ExportError, match="normalization is unknown"):
        infer_input_spec(path, tmp_path)
    with pytest.raises(ExportError, match=r"--mean 0\.5019608 --std 0\.00392157"):
        infer_input_spec(path, tmp_path, normalization="none")
    assert infer_input_spec(path, tmp_path, mean=0.5019608, std=0.00392157).mean == (0.5019608,) * 3


@pytest.mark.parametrize(
    ("shape", "size", "message"),
    [
        ((1, 5, 8, 8), None, r'"input" .* shape \[1,5,8,8\]; expected .* 1 or 3 channels'),
        ((1, 192), None, "1 or 3 channels"),
        ((1, 3, 8, 12), 8, "size must be 8x12 .* got 8x8. Omit --size"),
        ((1, 3, 8, 12), (12, 8), "size must be 8x12 .* got 12x8"),
        ((1, 3, 8, "w"), None, "Pass --size 8xW"),
    ],
)
def test_unsupported_shape_or_contradicting_size_is_refused(tmp_path, shape, size, message):
    with pytest.raises(ExportError, match=message):
        infer_input_spec(write_classifier(tmp_path / "m.onnx", shape), tmp_path, size=size, normalization="unit")


def test_ambiguous_layout_is_refused(tmp_path):
    builder = GraphBuilder()
    path = write_graph(tmp_path / "m.onnx", builder, builder.add("Relu", "input"), ("a", "b", "c", "d"))
    with pytest.raises(ExportError, match="ambiguous: the graph runs as NCHW and as NHWC"):
        infer_input_spec(path, tmp_path, normalization="unit")

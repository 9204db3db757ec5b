import numpy as np
import onnx
import pytest

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.bundle import QuantizationTarget
from trtship.graphs.editing import FLOAT16, FLOAT32, get_constant, parse_model, serialize_model
from trtship.graphs.qdq import convert_float_precision, insert_dequantized_constant, insert_qdq_pair, round_scales
from trtship.graphs.runner import GraphRunner

BATCH = np.concatenate(create_graph_inputs())


def create_single_node_model(op_type, *constants):
    builder = GraphBuilder()
    model = parse_model(builder.serialize(builder.add(op_type, "images", *constants)))
    return model, model.graph[0]


def run_model(model):
    content = serialize_model(model)
    onnx.checker.check_model(content, full_check=True)
    return GraphRunner(content, simulate_int8=True)(BATCH)[0]


def test_round_scales_uses_normal_fp16_values_only_for_tensorrt():
    scales = np.array([0.1, 1e-9])
    expected = np.array([0.1, np.finfo(np.float16).smallest_normal], np.float16).astype(np.float32)
    np.testing.assert_array_equal(round_scales(scales, QuantizationTarget.TENSORRT), expected, strict=True)
    for target in (QuantizationTarget.ONNXRUNTIME, QuantizationTarget.OPENVINO):
        np.testing.assert_array_equal(round_scales(scales, target), scales.astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("target", "zero_point", "dtype", "max_quantized_value"),
    [
        (QuantizationTarget.TENSORRT, 0, np.int8, 127),
        (QuantizationTarget.ONNXRUNTIME, 55, np.uint8, 255),
        (QuantizationTarget.OPENVINO, 55, np.uint8, 255),
    ],
)
def test_qdq_pair_rounds_and_clips_in_target_dtype(target, zero_point, dtype, max_quantized_value):
    model, node = create_single_node_model("Neg")
    scale = 1 / 256
    node.replace_input_with(0, insert_qdq_pair(node, node.inputs[0], target, scale, zero_point, name="x"))
    quantize_node, dequantize_node, _ = model.graph
    assert (quantize_node.name, dequantize_node.name) == ("x.q", "x.dq")
    assert quantize_node.inputs[1:] == dequantize_node.inputs[1:]
    assert get_constant(quantize_node.inputs[2]).dtype == dtype
    expected = -np.minimum(np.rint(BATCH / scale), max_quantized_value - zero_point) * scale
    np.testing.assert_array_equal(run_model(model), expected)


@pytest.mark.parametrize(
    ("dtype", "scales", "zero_points"),
    [(np.int8, 0.5, 0), (np.int8, np.arange(1, 9), np.arange(-4, 4)), (np.int32, np.arange(1, 9), 0)],
)
def test_dequantized_constant_applies_scales_and_zero_points_along_axis(dtype, scales, zero_points):
    model, node = create_single_node_model("Add", np.zeros((8, 8)))
    quantized_values, scales = np.arange(64, dtype=dtype).reshape(8, 8).T, np.asarray(scales, np.float32)
    node.replace_input_with(
        1, insert_dequantized_constant(node, quantized_values, scales, zero_points, name="w", axis=1)
    )
    np.testing.assert_allclose(run_model(model), BATCH + (quantized_values - zero_points) * scales, atol=1e-4)


@pytest.mark.parametrize(
    ("target", "fp32_nodes", "expected_dtype"),
    [
        (QuantizationTarget.TENSORRT, (), FLOAT16),
        (QuantizationTarget.TENSORRT, ("n0",), FLOAT32),
        (QuantizationTarget.ONNXRUNTIME, (), FLOAT32),
        (QuantizationTarget.OPENVINO, (), FLOAT32),
    ],
)
def test_convert_float_precision_uses_fp16_only_for_tensorrt(target, fp32_nodes, expected_dtype):
    model, node = create_single_node_model("Neg")
    node.replace_input_with(0, insert_qdq_pair(node, node.inputs[0], target, 0.01, 0, name="x"))
    quantize_node = model.graph[0]
    onnx.checker.check_model(serialize_model(convert_float_precision(model, target, fp32_nodes)), full_check=True)
    assert node.inputs[0].dtype == expected_dtype
    assert get_constant(quantize_node.inputs[1]).item() == round_scales(0.01, target)

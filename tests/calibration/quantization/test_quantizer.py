"""Q/DQ placement on graphs of a few nodes."""

import numpy as np
import onnx
import pytest

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.bundle import InputSpec, ModelSpec, QuantizationTarget
from trtship.calibration.options import Method
from trtship.calibration.quantization.quantizer import Quantizer
from trtship.errors import CalibrationError
from trtship.export.prequantized import measure_int8_mac_fraction
from trtship.graphs.editing import FLOAT16, get_constant, parse_model, serialize_model
from trtship.graphs.fp16 import emulate_fp16
from trtship.graphs.overflow import find_fp32_nodes
from trtship.graphs.runner import GraphRunner
from trtship.runtime.backends.onnxruntime import create_cpu_session, create_session_options
from trtship.runtime.backends.openvino import OpenVinoGraph

INPUTS = create_graph_inputs()
BATCH = np.concatenate(INPUTS)
SPEC = ModelSpec((), InputSpec.for_yolo(8))
QUANTIZED_OPERANDS = ["DequantizeLinear", "DequantizeLinear"]


def create_quantizer(fp32_graph, fp32_nodes=()):
    return Quantizer(fp32_graph, SPEC, INPUTS, [], Method.MSE, fp32_nodes)


def quantize_and_verify(builder, output):
    """Assert that every target's graph is valid ONNX and within 5% of FP32, and return TensorRT's."""
    fp32_graph = builder.serialize(output)
    quantizer = create_quantizer(fp32_graph, find_fp32_nodes(fp32_graph, INPUTS))
    graphs = {target: quantizer.build_graph(target, quantizer.quantizable_layers) for target in QuantizationTarget}
    expected = GraphRunner(fp32_graph)(BATCH)[0]
    for graph in graphs.values():
        onnx.checker.check_model(graph, full_check=True)
        actual = GraphRunner(serialize_model(emulate_fp16(parse_model(graph))), simulate_int8=True)(BATCH)[0]
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)
    return parse_model(graphs[QuantizationTarget.TENSORRT]).graph


def get_producer_types(graph, op_type):
    """Return, for each node of `op_type`, the operator types of its producers."""
    return [[producer.op_type for producer in node.predecessors()] for node in graph if node.op_type == op_type]


def test_tensorrt_graph_is_symmetric_with_fp16_scales_and_float_bias():
    builder = GraphBuilder()
    graph = quantize_and_verify(builder, builder.add_conv(builder.add("Relu", builder.add_conv("images", 3, 8)), 8, 5))
    assert get_producer_types(graph, "Conv") == [QUANTIZED_OPERANDS] * 2
    for node in graph:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = map(get_constant, node.inputs[1:])
            assert (scale.dtype, zero_point.dtype) == (np.float16, np.int8)
            assert scale.min() >= np.finfo(np.float16).smallest_normal and not zero_point.any()
    _, weights, bias = next(node for node in reversed(graph) if node.op_type == "Conv").inputs
    assert (get_constant(weights.producer().inputs[1]).shape, bias.dtype) == ((5,), FLOAT16)


def test_no_qdq_between_convolution_and_silu():
    builder = GraphBuilder()
    graph = quantize_and_verify(builder, builder.add_conv(builder.add_silu(builder.add_conv("images", 3, 8)), 8, 8))
    assert get_producer_types(graph, "Sigmoid") == [["Conv"]]
    assert get_producer_types(graph, "Mul") == [["Conv", "Sigmoid"]]
    assert get_producer_types(graph, "Conv") == [QUANTIZED_OPERANDS] * 2


@pytest.mark.parametrize("has_projection", [False, True])
def test_residual_add_quantizes_only_the_shortcut(has_projection):
    builder = GraphBuilder()
    x = builder.add("Relu", builder.add_conv("images", 3, 8))
    branch = builder.add_conv(builder.add("Relu", builder.add_conv(x, 8, 8)), 8, 8)
    residual_sum = builder.add("Add", branch, builder.add_conv(x, 8, 8) if has_projection else x)
    graph = quantize_and_verify(builder, builder.add_conv(residual_sum, 8, 8))
    assert get_producer_types(graph, "Add") == [["Conv", "DequantizeLinear"]]


def test_concat_inputs_and_output_share_scale():
    builder = GraphBuilder()
    branches = [builder.add_conv("images", 3, 4, gain=gain) for gain in (1, 2)]
    graph = quantize_and_verify(builder, builder.add_conv(builder.add("Concat", *branches, axis=1), 8, 8))
    concat = next(node for node in graph if node.op_type == "Concat")
    assert len({float(get_constant(node.inputs[1])) for node in (*concat.predecessors(), *concat.successors())}) == 1


def test_openvino_graph_omits_qdq_after_concat_and_still_runs_int8():
    builder = GraphBuilder()
    branches = [builder.add_silu(builder.add_conv("images", 3, 4, gain=gain)) for gain in (1, 2)]
    quantizer = create_quantizer(builder.serialize(builder.add_conv(builder.add("Concat", *branches, axis=1), 8, 8)))
    int8_graph = quantizer.build_graph(QuantizationTarget.OPENVINO, quantizer.quantizable_layers)
    assert get_producer_types(parse_model(int8_graph).graph, "Conv")[-1] == ["Concat", "DequantizeLinear"]
    assert measure_int8_mac_fraction(parse_model(int8_graph), SPEC.input_shape) == 1
    compiled_model = OpenVinoGraph(int8_graph, SPEC, exact=True).compile_networks((8, 8), 1)[0].compiled_model
    layers = [layer.get_rt_info() for layer in compiled_model.get_runtime_model().get_ops()]
    precisions = [
        layer["runtimePrecision"].astype(str) for layer in layers if layer["layerType"].astype(str) == "Convolution"
    ]
    assert precisions == ["u8"] * 3


def test_max_pool_and_nearest_resize_share_scale():
    builder = GraphBuilder()
    x = builder.add_silu(builder.add_conv("images", 3, 8))
    pooled = builder.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    graph = quantize_and_verify(
        builder, builder.add_conv(builder.add("Resize", pooled, "", [1.0, 1.0, 2.0, 2.0]), 8, 8)
    )
    assert get_producer_types(graph, "MaxPool") == get_producer_types(graph, "Resize") == [["DequantizeLinear"]]
    scales = [float(get_constant(node.inputs[1])) for node in graph if node.op_type == "QuantizeLinear"]
    assert len(scales) == 4 and len(set(scales[1:])) == 1


def test_average_pool_input_is_not_quantized():
    builder = GraphBuilder()
    pooled = builder.add("AveragePool", builder.add("Relu", builder.add_conv("images", 3, 8)), kernel_shape=[2, 2])
    graph = quantize_and_verify(builder, builder.add_conv(pooled, 8, 8))
    assert get_producer_types(graph, "AveragePool") == [["Relu"]]
    assert get_producer_types(graph, "Conv") == [QUANTIZED_OPERANDS] * 2


def test_squeeze_and_excitation_block_is_not_quantized():
    builder = GraphBuilder()
    x = builder.add("Relu", builder.add_conv("images", 3, 16))
    squeezed = builder.add("Conv", builder.add("GlobalAveragePool", x), builder.rng.normal(size=(4, 16, 1, 1)))
    gate = builder.add("Conv", builder.add("Relu", squeezed), builder.rng.normal(size=(16, 4, 1, 1)) / 4)
    graph = quantize_and_verify(builder, builder.add_conv(builder.add("Mul", x, builder.add("Sigmoid", gate)), 16, 16))
    assert get_producer_types(graph, "Conv") == [
        QUANTIZED_OPERANDS,
        ["GlobalAveragePool"],
        ["Relu"],
        QUANTIZED_OPERANDS,
    ]
    assert get_producer_types(graph, "Mul") == [["Relu", "Sigmoid"]]


def test_attention_quantizes_only_the_projections():
    builder = GraphBuilder()
    query, key, value = (builder.add("MatMul", "images", builder.rng.normal(size=(8, 8)) / 3) for _ in range(3))
    scores = builder.add("Softmax", builder.add("MatMul", query, builder.add("Transpose", key, perm=[0, 1, 3, 2])))
    graph = quantize_and_verify(builder, builder.add("MatMul", builder.add("MatMul", scores, value), np.eye(8)))
    expected = [*[QUANTIZED_OPERANDS] * 3, ["MatMul", "Transpose"], ["Softmax", "MatMul"], QUANTIZED_OPERANDS]
    assert get_producer_types(graph, "MatMul") == expected
    assert get_producer_types(graph, "Softmax") == [["MatMul"]]


def test_layer_norm_runs_in_fp32_with_qdq_downstream():
    builder = GraphBuilder()
    normalized = builder.add("LayerNormalization", "images", [30.0] + [1.0] * 7, np.full(8, 0.1))
    transposed = builder.add("Transpose", normalized, perm=[0, 2, 1, 3])
    graph = quantize_and_verify(builder, builder.add("MatMul", transposed, builder.rng.normal(size=(8, 8))))
    layer_norm = next(node for node in graph if node.op_type == "LayerNormalization")
    assert layer_norm.outputs[0].dtype != FLOAT16 and layer_norm.inputs[0].name == "images"
    assert get_producer_types(graph, "QuantizeLinear") == [["Transpose"]]
    assert get_producer_types(graph, "MatMul") == [QUANTIZED_OPERANDS]


def test_linear_layers_are_quantized_but_not_depthwise_conv_or_residual_stream():
    builder = GraphBuilder()
    x = builder.add_conv("images", 1, 3, group=3)
    linear = builder.add("MatMul", builder.add("Gelu", x), builder.rng.normal(size=(8, 8)))
    output = builder.add("MatMul", builder.add("Gelu", builder.add("Add", x, linear)), np.eye(8, 3))
    graph = quantize_and_verify(builder, output)
    assert get_producer_types(graph, "Conv") == [["Cast"]]
    assert get_producer_types(graph, "Add") == [["Conv", "MatMul"]]
    assert get_producer_types(graph, "MatMul") == [QUANTIZED_OPERANDS] * 2


def test_layer_is_excluded_if_input_scale_underflows_fp16():
    builder = GraphBuilder()
    attenuated = builder.add("Mul", builder.add_conv("images", 3, 8), 1e-3)
    graph = quantize_and_verify(builder, builder.add_conv(attenuated, 8, 8, gain=1e3))
    assert get_producer_types(graph, "Conv") == [QUANTIZED_OPERANDS, ["Mul"]]


def test_onnxruntime_does_not_requantize_excluded_layer(tmp_path):
    builder = GraphBuilder()
    output = builder.add("Neg", builder.add_conv(builder.add_conv(builder.add_conv("images", 3, 8), 8, 8), 8, 8))
    quantizer, options = create_quantizer(builder.serialize(output)), create_session_options()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    create_cpu_session(quantizer.build_graph(QuantizationTarget.ONNXRUNTIME, {"n0", "n2"}), options)
    op_types = [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]
    assert (op_types.count("QLinearConv"), op_types.count("Conv")) == (2, 1)


def test_excluded_head_reads_shared_input_unquantized():
    builder = GraphBuilder()
    shared = builder.add_silu(builder.add_conv("images", 3, 8))
    outputs = builder.add_conv(shared, 8, 4), builder.add_conv(builder.add_conv(shared, 8, 8), 8, 4)
    quantizer = create_quantizer(builder.serialize(*outputs))
    graph = parse_model(quantizer.build_graph(QuantizationTarget.TENSORRT, quantizer.quantizable_layers - {"n3"})).graph
    assert get_producer_types(graph, "Conv") == [QUANTIZED_OPERANDS, ["Mul"], QUANTIZED_OPERANDS, QUANTIZED_OPERANDS]


def test_quantizer_handles_zero_and_near_zero_weight_channels():
    builder = GraphBuilder()
    weights = builder.rng.normal(size=(4, 3, 1, 1)) * np.reshape([1, 0, 1e-20, 1], (4, 1, 1, 1))
    graph = quantize_and_verify(builder, builder.add_conv(builder.add("Conv", "images", weights, np.ones(4)), 4, 4))
    assert get_producer_types(graph, "Conv") == [QUANTIZED_OPERANDS] * 2


def test_quantizer_rejects_graph_without_quantizable_layers():
    builder = GraphBuilder()
    with pytest.raises(CalibrationError, match="no convolution or linear layer"):
        quantize_and_verify(builder, builder.add("Relu", "images"))

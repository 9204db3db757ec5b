"""How TensorRT-RTX fuses the Q/DQ placement. Its builder logs the engine inspector's layer list, and needs no GPU."""

import re

import numpy as np
import pytest

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.bundle import InputSpec, ModelSpec, QuantizationTarget
from trtship.calibration.options import Method
from trtship.calibration.quantization.quantizer import Quantizer
from trtship.graphs.overflow import find_fp32_nodes
from trtship.runtime.backends.tensorrt_library import RTX, list_installed_libraries, load_library

pytestmark = pytest.mark.skipif(RTX not in list_installed_libraries(), reason="needs TensorRT-RTX")


def build_engine_layers(fp32_graph, compute_capability, monkeypatch):
    """Quantize and build `fp32_graph`, and return the type and the input dtypes of each engine layer."""
    inputs, spec = create_graph_inputs(), ModelSpec((), InputSpec.for_yolo(8))
    quantizer = Quantizer(fp32_graph, spec, inputs, [], Method.MSE, find_fp32_nodes(fp32_graph, inputs))
    api, logger, messages = load_library(RTX).api, load_library(RTX).logger, []
    monkeypatch.setattr(type(logger), "log", lambda _, severity, message: messages.append(message))
    builder = api.Builder(logger)
    network = builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = api.OnnxParser(network, logger)
    assert parser.parse(quantizer.build_graph(QuantizationTarget.TENSORRT, quantizer.quantizable_layers))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("images", *[(1, 3, 8, 8)] * 3)
    config.add_optimization_profile(profile)
    config.profiling_verbosity, config.num_compute_capabilities = api.ProfilingVerbosity.DETAILED, 1
    config.set_compute_capability(api.ComputeCapability.__members__[compute_capability], 0)
    assert builder.build_serialized_network(network, config)
    layers = re.findall(r"LayerType: (\w+), Inputs: \[(.*?)\], (?:Constants|Outputs)", "\n".join(messages))
    return [
        (layer_type, set(re.findall(r"Datatype: (\w+)", layer_inputs)))
        for layer_type, layer_inputs in layers
        if layer_inputs
    ]


def get_weighted_layer_dtypes(layers):
    """Return the input dtypes of convolutions and GEMMs. Every other layer is a generated kernel, of type "kgen"."""
    return [dtypes for layer_type, dtypes in layers if layer_type != "kgen"]


def add_silu_block(builder, x):
    return builder.add_silu(builder.add_conv(x, 32, 32))


def add_residual_block(builder, x):
    return builder.add("Relu", builder.add("Add", builder.add_conv(x, 32, 32), x))


def add_concat_block(builder, x):
    return builder.add("Concat", *(builder.add_silu(builder.add_conv(x, 32, 16)) for _ in range(2)), axis=1)


def add_pooling_block(builder, x):
    return builder.add("MaxPool", add_silu_block(builder, x), kernel_shape=[3, 3], pads=[1] * 4)


def create_block_graph(add_block):
    """Return a graph with the block between two convolutions."""
    builder = GraphBuilder()
    block_output = add_block(builder, builder.add("Relu", builder.add_conv("images", 3, 32)))
    return builder.serialize(builder.add_conv(block_output, 32, 32))


@pytest.mark.parametrize(
    ("add_block", "conv_count"),
    [(add_silu_block, 3), (add_residual_block, 3), (add_concat_block, 4), (add_pooling_block, 3)],
)
def test_each_convolution_has_int8_inputs_and_at_most_one_epilogue_kernel(monkeypatch, add_block, conv_count):
    layers = build_engine_layers(create_block_graph(add_block), "SM86", monkeypatch)
    conv_dtypes = get_weighted_layer_dtypes(layers)
    assert conv_dtypes == [{"Int8"}] * len(conv_dtypes) and len(conv_dtypes) >= 3
    assert len(layers) - len(conv_dtypes) <= 1 + conv_count  # one additional kernel quantizes the network input


def test_linear_layers_after_layer_norm_have_int8_inputs(monkeypatch):
    builder = GraphBuilder()
    tokens = builder.add("Reshape", builder.add("Relu", builder.add_conv("images", 3, 32)), [0, 32, 64])
    normalized = builder.add("LayerNormalization", tokens, np.ones(64), np.zeros(64))
    hidden = builder.add("Gelu", builder.add("MatMul", normalized, builder.rng.normal(size=(64, 64))))
    fp32_graph = builder.serialize(builder.add("MatMul", hidden, builder.rng.normal(size=(64, 64))))
    assert get_weighted_layer_dtypes(build_engine_layers(fp32_graph, "SM86", monkeypatch)) == [{"Int8"}] * 3


def test_int8_graph_runs_in_fp16_on_turing(monkeypatch):
    """This is why `precision="auto"` selects FP16 there. A failure means TensorRT-RTX now has INT8 kernels for sm75."""
    layers = build_engine_layers(create_block_graph(add_silu_block), "SM75", monkeypatch)
    assert get_weighted_layer_dtypes(layers) == [{"Half"}] * 3

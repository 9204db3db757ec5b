import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.networks import GraphBuilder
from trtship.calibration.quantization.gptq import quantize_weights_gptq
from trtship.calibration.quantization.hessians import HessianAccumulator
from trtship.graphs.editing import parse_model


def create_conv_node(weights, **attributes):
    builder = GraphBuilder()
    return parse_model(builder.serialize(builder.add("Conv", "images", weights, **attributes))).graph[0]


@given(
    seed=st.integers(0, 99),
    kernel_size=st.sampled_from([1, 3]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    padding=st.integers(0, 2),
    group_count=st.sampled_from([1, 2]),
    max_quantized_value=st.sampled_from([63, 127]),
)
def test_gptq_has_lower_error_than_round_to_nearest_and_exact_bias_correction(
    seed, kernel_size, stride, dilation, padding, group_count, max_quantized_value
):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(32, 8, kernel_size, kernel_size)).astype(np.float32)
    # The channels are strongly correlated, as in trained networks.
    inputs = (rng.random((8, 1, 8, 8)) + 0.1 * rng.normal(size=(8, 8 * group_count, 8, 8))).astype(np.float32)
    node = create_conv_node(
        weights, strides=[stride] * 2, dilations=[dilation] * 2, pads=[padding] * 4, group=group_count
    )
    accumulator = HessianAccumulator(node, len(inputs))
    for index, image in enumerate(inputs):
        accumulator.add_patches(accumulator.sample_patches(image[None], index))
    scales = np.abs(weights).max(axis=(1, 2, 3), keepdims=True) / max_quantized_value
    result = quantize_weights_gptq(weights, scales.ravel(), max_quantized_value, accumulator)

    def compute_output_errors(quantized_values):
        weight_errors = torch.from_numpy(quantized_values * scales - weights)
        return torch.conv2d(
            torch.from_numpy(inputs), weight_errors, None, stride, padding, dilation, group_count
        ).numpy()

    gptq_errors = compute_output_errors(result.quantized_values)
    assert np.abs(result.quantized_values).max() <= max_quantized_value
    assert np.linalg.norm(gptq_errors) < np.linalg.norm(compute_output_errors(np.rint(weights / scales)))
    assert result.bias_correction == pytest.approx(gptq_errors.mean(axis=(0, 2, 3)), abs=1e-5)


def test_wide_layer_uses_hessian_blocks_and_zero_hessian_rounds_to_nearest():
    weights = np.random.default_rng(0).normal(size=(2, 1024, 3, 3)).astype(np.float32)
    accumulator = HessianAccumulator(create_conv_node(weights), 1)
    accumulator.add_patches(accumulator.sample_patches(np.zeros((1, 1024, 8, 8), np.float32), 0))
    assert accumulator.compute_moments()[1].shape == (16, 576, 576)
    scales = np.full(2, 0.05, np.float32)
    result = quantize_weights_gptq(weights, scales, 127, accumulator)
    np.testing.assert_array_equal(result.quantized_values, np.rint(weights / scales[0]))

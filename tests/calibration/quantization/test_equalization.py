import numpy as np
import pytest

from tests.networks import GraphBuilder, create_graph_inputs
from trtship.calibration.quantization.equalization import equalize_channels
from trtship.graphs.editing import parse_model
from trtship.graphs.runner import GraphRunner

INPUTS = create_graph_inputs()


def compute_tensor(model, name):
    return GraphRunner.with_named_outputs(model, [name])(np.concatenate(INPUTS))[0]


def test_equalize_caps_conv_gain_and_preserves_outputs():
    builder = GraphBuilder()
    weights = np.reshape([1, 0.5, 0.01] * 3, (3, 3, 1, 1)).swapaxes(0, 1)
    activation = builder.add("Relu", builder.add("Conv", "images", weights))
    output = builder.add_conv(activation, 3, 4)
    original, equalized = (parse_model(builder.serialize(output)) for _ in range(2))
    equalize_channels(equalized, {"n0", "n2"}, INPUTS)
    np.testing.assert_allclose(compute_tensor(equalized, output), compute_tensor(original, output), atol=1e-5)
    amax = compute_tensor(equalized, activation).max(axis=(0, 2, 3))
    assert amax[0] / amax == pytest.approx([1, 2**0.5, 50], rel=1e-3)  # the last channel's gain is capped at 2


@pytest.mark.parametrize(("perm", "is_smoothed"), [([0, 2, 1, 3], True), ([0, 1, 3, 2], False)])
def test_equalize_smooths_layer_norm_outlier_only_if_channel_axis_stays_last(perm, is_smoothed):
    builder = GraphBuilder()
    normalized = builder.add("LayerNormalization", "images", [30.0] + [1.0] * 7, np.full(8, 0.1))
    activation = builder.add("Transpose", normalized, perm=perm)
    output = builder.add("MatMul", activation, builder.rng.normal(size=(8, 8)))
    original, equalized = (parse_model(builder.serialize(output)) for _ in range(2))
    equalize_channels(equalized, {"n2"}, INPUTS)
    np.testing.assert_allclose(compute_tensor(equalized, output), compute_tensor(original, output), atol=1e-4)
    original_magnitudes, magnitudes = (np.abs(compute_tensor(model, activation)) for model in (original, equalized))
    assert (np.median(magnitudes) > 4 * np.median(original_magnitudes)) == is_smoothed
    assert magnitudes.max() == pytest.approx(original_magnitudes.max())

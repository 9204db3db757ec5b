import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtship.calibration.options import Method
from trtship.calibration.quantization.ranges import HistogramSample, TensorHistogram
from trtship.errors import CalibrationError


def create_histogram(*tensors):
    histogram = TensorHistogram()
    for tensor in tensors:
        histogram.add_sample(HistogramSample.from_tensor(np.asarray(tensor, np.float32)))
    return histogram


def compute_quantization_errors(values, params, symmetric):
    limits = (-128, 127) if symmetric else (0, 255)
    quantized_values = np.clip(np.round(values / params.scale) + params.zero_point, *limits)
    return np.abs((quantized_values - params.zero_point) * params.scale - values)


@given(seed=st.integers(0, 999), magnitude=st.floats(1e-4, 1e4), mean=st.floats(-3, 3), symmetric=st.booleans())
def test_max_method_never_clips_and_mse_method_has_no_larger_error(seed, magnitude, mean, symmetric):
    values = (np.random.default_rng(seed).laplace(mean, size=20_000) * magnitude).astype(np.float32)
    max_params, mse_params = (
        create_histogram(values).compute_params(method, symmetric=symmetric) for method in (Method.MAX, Method.MSE)
    )
    max_errors = compute_quantization_errors(values, max_params, symmetric)
    mse_errors = compute_quantization_errors(values, mse_params, symmetric)
    assert max_errors.max() <= max_params.scale * 0.501
    assert np.sum(mse_errors**2) <= 1.05 * np.sum(max_errors**2)
    assert mse_params.zero_point == 0 if symmetric else 0 <= mse_params.zero_point <= 255


def test_mse_and_percentile_methods_clip_rare_outlier():
    histogram = create_histogram(*[np.linspace(0, 1, 100_000)] * 20, [5])
    thresholds = {method: histogram.compute_params(method, symmetric=True).scale * 127 for method in Method}
    assert thresholds[Method.MAX] == 5 and thresholds[Method.MSE] < 3
    assert thresholds[Method.PERCENTILE] == pytest.approx(1, abs=0.01)


@given(st.permutations(range(5)), st.sampled_from(Method))
def test_params_are_independent_of_sample_order(order, method):
    tensors = [np.random.default_rng(seed).normal(size=500) * 3**seed for seed in range(5)]
    expected = create_histogram(*tensors).compute_params(method, symmetric=True)
    assert create_histogram(*(tensors[index] for index in order)).compute_params(method, symmetric=True) == expected


def test_entropy_method_clips_tail_keeps_uniform_range_and_ignores_spike():
    def compute_threshold(*tensors):
        return 127 * create_histogram(*tensors).compute_params(Method.ENTROPY, symmetric=True).scale

    rng = np.random.default_rng(0)
    gaussian_threshold = compute_threshold(*rng.normal(size=(50, 10_000)), [40])
    assert 3 < gaussian_threshold < 10
    assert compute_threshold(*rng.uniform(-1, 1, (50, 10_000))) > 0.95
    spike_threshold = compute_threshold(*rng.normal(size=(50, 10_000)), [40], np.full(50_000, 0.3))
    assert spike_threshold == pytest.approx(gaussian_threshold, rel=0.2)


@given(seed=st.integers(0, 99), symmetric=st.booleans())
def test_params_report_their_mse_and_clipping_weight_widens_range(seed, symmetric):
    values = np.random.default_rng(seed).laplace(size=20_000).astype(np.float32)
    narrow_params, wide_params = (
        create_histogram(values).compute_params(Method.AUTO, symmetric=symmetric, clipping_weight=weight)
        for weight in (0.01, 100)
    )
    expected_mse = np.mean(compute_quantization_errors(values, narrow_params, symmetric) ** 2)
    assert wide_params.scale > narrow_params.scale
    assert narrow_params.rounding_mse + narrow_params.clipping_mse == pytest.approx(expected_mse, rel=0.1)


@pytest.mark.parametrize(("activation_function", "expected_minimum"), [(None, -40), ("SiLU", -6.5), ("HardSwish", -3)])
def test_range_excludes_inputs_where_activation_saturates(activation_function, expected_minimum):
    histogram = create_histogram(np.linspace(-40, 4, 20_000))
    params = histogram.compute_params(Method.MSE, symmetric=False, activation_function=activation_function)
    assert -params.zero_point * params.scale == pytest.approx(expected_minimum, abs=1.1)


@given(st.sampled_from(Method), st.booleans(), st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=20))
def test_params_are_valid_for_any_finite_tensor(method, symmetric, values):
    params = create_histogram(values).compute_params(method, symmetric=symmetric)
    assert 0 < params.scale < np.inf and 0 <= params.zero_point <= 255


def test_all_zero_tensor_has_positive_scale():
    assert create_histogram([0, 0]).compute_params(Method.MSE, symmetric=False).scale > 0


def test_histogram_sample_rejects_nan():
    with pytest.raises(CalibrationError, match="NaN"):
        create_histogram([1, np.nan])

"""The recommendation, on synthetic results."""

import pytest
from msgspec.structs import replace

from tests.benchmarks.results import create_result
from trtship.benchmarks.recommendation import list_slow_int8_notes, recommend_config
from trtship.bundle import Bundle


def replace_check_refusals(manifest, refusal):
    return replace(manifest, checks=tuple(replace(check, refusal=refusal) for check in manifest.checks))


@pytest.fixture
def manifest(classifier_bundle):
    """A manifest whose accuracy checks all passed."""
    return replace_check_refusals(Bundle.open(classifier_bundle).manifest, None)


@pytest.mark.parametrize(
    ("int8_ms", "int8_accuracy", "expected_precision", "expected_reason"),
    [
        (1.0, 79.5, "int8", "a drop of 0.50 points from FP32"),
        (1.0, 80.5, "int8", "a drop of -0.50 points from FP32"),
        (1.0, None, "int8", "The bundle's accuracy check estimated a drop"),
        (1.95, 80.0, "fp16", "int8 is no faster than fp16: network latency 1.95 ms vs. 2.00 ms"),
        (1.0, 79.4, "fp16", "Rejected tensorrt int8 (1.00 ms): its top-1 drop of 0.60 points exceeds"),
    ],
)
def test_recommend_config_selects_lowest_latency_within_budget(
    manifest, int8_ms, int8_accuracy, expected_precision, expected_reason
):
    float_accuracy = int8_accuracy and 80
    results = [
        create_result("pytorch fp32", 0.5, float_accuracy),
        create_result("tensorrt fp16", 2, float_accuracy),
        create_result("tensorrt int8", int8_ms, int8_accuracy),
    ]
    recommendation = recommend_config(results, manifest)
    assert (recommendation.backend, recommendation.precision) == ("tensorrt", expected_precision)
    assert expected_reason in " ".join(recommendation.reasons)


def test_recommend_config_rejects_precision_that_failed_accuracy_check(manifest):
    manifest = replace_check_refusals(manifest, "scores are halved.")
    results = [create_result("openvino int8", 1, device="cpu"), create_result("openvino fp32", 9, device="cpu")]
    assert recommend_config(results, manifest).precision == "fp32"
    recommendation = recommend_config(results[:1], manifest)
    assert recommendation.backend is None and "scores are halved" in recommendation.reasons[0]


@pytest.mark.parametrize(
    ("int8_ms", "expected"),
    [(1.0, ["On tensorrt, int8 is no faster than fp16: network latency 1.00 ms vs. 1.00 ms."]), (0.7, [])],
)
def test_slow_int8_note_compares_with_fastest_float_precision(int8_ms, expected):
    latencies = {"tensorrt fp32": 2.0, "tensorrt fp16": 1.0, "tensorrt int8": int8_ms}
    assert list_slow_int8_notes([create_result(name, ms) for name, ms in latencies.items()]) == expected

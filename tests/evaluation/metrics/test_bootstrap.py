from functools import partial

import numpy as np
import pytest

from trtship.evaluation.metrics.bootstrap import ConfidenceInterval, compute_weighted_mean, run_bootstrap


def test_confidence_interval_has_95_percent_coverage():
    rng, true_mean, covered_count = np.random.default_rng(0), 0.2, 0
    for _ in range(100):
        statistic = partial(compute_weighted_mean, rng.normal(true_mean, 1, 100))
        interval = ConfidenceInterval.from_bootstrap(run_bootstrap(statistic, 100), 100)
        covered_count += interval.low <= true_mean <= interval.high
    assert 88 <= covered_count < 100


@pytest.mark.parametrize(
    ("value", "low", "high", "expected_verdict", "expected_image_count"),
    [
        (0.1, -0.2, 0.5, "met", None),
        (1.0, 0.6, 1.4, "missed", None),
        (0.25, -0.25, 0.75, "inconclusive", 4000),
        (0.75, 0.0, 1.5, "inconclusive", 9000),
        (0.5, 0.0, 1.0, "inconclusive", None),
    ],
)
def test_interval_determines_verdict_and_required_image_count(value, low, high, expected_verdict, expected_image_count):
    interval = ConfidenceInterval(value, low, high, image_count=1000)
    assert interval.get_verdict(max_drop=0.5) == expected_verdict
    assert interval.estimate_required_images(max_drop=0.5) == expected_image_count

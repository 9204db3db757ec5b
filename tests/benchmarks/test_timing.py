"""The interleaved timer and the statistics that benchmarks report."""

import itertools

import pytest

from trtship.timing import Timing, time_interleaved


def test_time_interleaved_alternates_calls_and_keeps_every_sample():
    call_log = []
    durations = {"fast": 1, "slow": 50}
    calls = {name: lambda name=name: call_log.append(name) for name in durations}
    samples = time_interleaved(calls, seconds=40, clock=lambda: sum(map(durations.get, call_log)))
    assert samples == {"fast": [1] * 40, "slow": [50] * 10}
    assert sum(previous != current for previous, current in itertools.pairwise(call_log)) == 10


def test_from_samples_computes_percentiles_and_throughput():
    timing = Timing.from_samples([0.001] * 98 + [0.101] * 2, batch_size=3)
    assert (timing.p50_ms, timing.p95_ms, timing.p99_ms, timing.images_per_second) == pytest.approx((1, 1, 101, 1000))

"""Interleaved timing of several callables, so that clock drift and background load affect all of them equally."""

import time
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from trtship.progress import track_iteration

NOISE_RATIO = 0.95  # a duration counts as faster than another only if their ratio is below this value


@dataclass(frozen=True)
class Timing:
    """Latency and throughput at one batch size. Outliers are included.

    Attributes:
        calls: The number of timed calls. Each call processes one batch.
        p50_ms: The median duration of a call, in milliseconds.
        p95_ms: The 95th percentile of the duration.
        p99_ms: The 99th percentile of the duration.
        images_per_second: The total image count divided by the total duration.
    """

    calls: int
    p50_ms: float
    p95_ms: float
    p99_ms: float
    images_per_second: float

    @classmethod
    def from_samples(cls, durations: list[float], batch_size: int) -> Self:
        """Summarize the durations of individual calls.

        Args:
            durations: The duration of each call, in seconds.
            batch_size: The number of images in each call.

        Returns:
            The percentiles and the throughput.
        """
        p50, p95, p99 = (1000 * np.percentile(durations, [50, 95, 99])).tolist()
        return cls(len(durations), p50, p95, p99, batch_size * len(durations) / sum(durations))


def time_call(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    """Return the duration of `call()` in seconds."""
    start_time = clock()
    call()
    return clock() - start_time


def time_interleaved[Key: Hashable](
    calls: Mapping[Key, Callable[[], object]],
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
    rounds: int = 10,
) -> dict[Key, list[float]]:
    """Time `calls` round-robin, reversing their order after each round. Returns every duration in seconds, by key.

    Each callable runs for about `seconds` in total, and at least once per round.
    """
    durations: dict[Key, list[float]] = {key: [] for key in calls}
    time_slice = seconds / rounds
    keys = list(calls)
    for round_index in track_iteration(range(rounds), "Timing", rounds):
        for key in keys:
            # An untimed call warms the caches. A callable slower than `time_slice` gets it in the first round only.
            if round_index == 0 or durations[key][-1] < time_slice:
                calls[key]()
            start_time = clock()
            durations[key].append(time_call(calls[key], clock))
            while clock() - start_time < time_slice:
                durations[key].append(time_call(calls[key], clock))
        keys.reverse()
    return durations

"""Timing the runners, end to end and network only, in interleaved rounds."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtship.benchmarks.runners import EAGER_PYTORCH, BenchmarkConfig, BenchmarkRunner, TimedCall
from trtship.bundle import Precision
from trtship.timing import Timing, time_call, time_interleaved

# Eager FP16 is at least this many times slower than FP32 only on a CPU without FP16 instructions.
_MAX_FP16_SLOWDOWN = 5
_SLOW_RUNNER_CALL_COUNT = 2


@dataclass
class LatencyMeasurement:
    samples: list[float]  # the seconds of each end-to-end call at batch size 1
    end_to_end: dict[int, Timing] = field(default_factory=dict)  # by batch size
    network: dict[int, Timing] = field(default_factory=dict)  # by batch size


def find_slow_configs(
    runners: Mapping[BenchmarkConfig, BenchmarkRunner], image: bytes, notes: list[str]
) -> set[BenchmarkConfig]:
    """Return the configurations that would take hours on a dataset, and append a note for each to `notes`.

    The only candidate is eager FP16 on a CPU, which is timed against FP32 on the encoded `image`.
    """
    fp32, fp16 = (BenchmarkConfig(EAGER_PYTORCH, precision, None) for precision in (Precision.FP32, Precision.FP16))
    if fp16 not in runners:
        return set()
    fp32_seconds, fp16_seconds = (
        min(map(time_call, [runners[config].bind_network([image])] * 2)) for config in (fp32, fp16)
    )
    if (slowdown := fp16_seconds / fp32_seconds) < _MAX_FP16_SLOWDOWN:
        return set()
    notes.append(
        f"{fp16} is {slowdown:.0f}x slower than fp32 on this CPU, so it was timed for only "
        f"{_SLOW_RUNNER_CALL_COUNT} calls at batch size 1, and its accuracy was not evaluated."
    )
    return {fp16}


def measure_slow_latency(
    runners: Mapping[BenchmarkConfig, BenchmarkRunner], images: Sequence[bytes]
) -> dict[BenchmarkConfig, LatencyMeasurement]:
    """Time the runners that `find_slow_configs` selected, with a fixed number of calls at batch size 1."""
    return measure_latency(runners, images, [1], seconds=0, round_count=_SLOW_RUNNER_CALL_COUNT)


def measure_latency(
    runners: Mapping[BenchmarkConfig, BenchmarkRunner],
    images: Sequence[bytes],
    batch_sizes: Sequence[int],
    seconds: float,
    round_count: int = 10,
) -> dict[BenchmarkConfig, LatencyMeasurement]:
    """Time each runner at each batch size on the encoded `images`, for `seconds` per measurement."""
    calls: dict[tuple[BenchmarkConfig, int, bool], TimedCall] = {}  # by config, batch size and whether end to end
    for config, runner in runners.items():
        runner.warm_up()
        for batch_size in batch_sizes:
            batch = list(itertools.islice(itertools.cycle(images), batch_size))
            calls[config, batch_size, True] = _bind_predict_batch(runner, images, batch_size)
            calls[config, batch_size, False] = runner.bind_network(batch)
    samples = time_interleaved(calls, seconds, rounds=round_count)
    measurements = {config: LatencyMeasurement(samples=samples[config, 1, True]) for config in runners}
    for (config, batch_size, is_end_to_end), durations in samples.items():
        timings = measurements[config].end_to_end if is_end_to_end else measurements[config].network
        timings[batch_size] = Timing.from_samples(durations, batch_size)
    return measurements


def _bind_predict_batch(runner: BenchmarkRunner, images: Sequence[bytes], batch_size: int) -> TimedCall:
    """Return a function that predicts the next `batch_size` of `images`, cycling through them."""
    image_cycle = itertools.cycle(images)
    return lambda: runner.predict_batch(list(itertools.islice(image_cycle, batch_size)))

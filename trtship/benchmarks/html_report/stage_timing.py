"""Breaking one image's latency down by pipeline stage."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtship.benchmarks.runners import BenchmarkRunner
from trtship.progress import track_iteration
from trtship.timing import time_call

STAGE_NAMES = ("decode", "resize", "network", "other")

_REPEAT_COUNT = 3


def time_stages(runners: Mapping[str, BenchmarkRunner], images: Sequence[bytes]) -> dict[str, list[float]]:
    """Return each runner's milliseconds for each of `STAGE_NAMES`: the mean over `images` of the per-image median.

    "other" is the inference time minus the network's: normalization, memory copies and post-processing.
    """
    median_seconds: dict[str, list[np.ndarray]] = {name: [] for name in runners}
    for image in track_iteration(images, "Timing stages", len(images)):
        for name, runner in runners.items():
            calls = runner.bind_stages(image)
            median_seconds[name].append(np.median([list(map(time_call, calls)) for _ in range(_REPEAT_COUNT)], axis=0))
    stage_ms = {}
    for name, medians in median_seconds.items():
        decode_ms, resize_ms, network_ms, inference_ms = (1000 * np.mean(medians, axis=0)).tolist()
        stage_ms[name] = [decode_ms, resize_ms, network_ms, max(inference_ms - network_ms, 0)]
    return stage_ms

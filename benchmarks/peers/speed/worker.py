"""The subprocess of one runner. For each image set named on stdin, it prints the predictions and timestamps as JSON.

    python -m benchmarks.peers.speed.worker MODULE RUNNER_NAME JOB.json

It runs in trtship's environment and in the peers', so it imports only the standard library.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

SOURCE_IMAGE_SET = "source"  # the name of the image set that is sampled from the command line's image directory
NO_DETECTION = -1
_GPU_REPEAT_COUNT = 32  # makes a pass long enough to keep every decoder thread busy

# Maps encoded images to each one's top class id, or `NO_DETECTION`. It must be lazy, so that each result is timed.
PeerRunner = Callable[[Sequence[bytes]], Iterable[int]]


@dataclass(frozen=True)
class PeerJob:
    bundle: str
    directory: str  # holds the ONNX exports, and one subdirectory for each image set
    gpu: bool
    is_detector: bool
    height: int
    width: int
    resize_to: int
    labels: list[str]

    def get_path(self, name: str) -> Path:
        return Path(self.directory, name)

    def read_images(self, set_name: str) -> list[bytes]:
        return [path.read_bytes() for path in sorted(self.get_path(set_name).iterdir())]


def is_serial(runner_name: str) -> bool:
    """Whether the runner finishes each image before it starts the next, so that result intervals are latencies."""
    return "stream" not in runner_name and "DataLoader" not in runner_name


def create_serial_runner(predict_class: Callable[[bytes], int]) -> PeerRunner:
    return lambda images: map(predict_class, images)


def main(module_name: str, runner_name: str, job_path: str) -> None:
    result_stream = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # redirect stdout to stderr, so that library output cannot corrupt the JSON
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    job = PeerJob(**json.loads(Path(job_path).read_text()))
    runner = importlib.import_module(f"{__package__}.{module_name}").PEER_RUNNERS[runner_name](job)
    repeat_count = _GPU_REPEAT_COUNT if job.gpu and not is_serial(runner_name) else 1
    for line in sys.stdin:
        images, class_ids = job.read_images(line.strip()) * repeat_count, []
        timestamps = [time.perf_counter()]
        for class_id in runner(images):
            timestamps.append(time.perf_counter())
            class_ids.append(int(class_id))
        print(json.dumps([class_ids[: len(images) // repeat_count], timestamps]), file=result_stream)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compare trtship with its peers from encoded bytes to results, in interleaved rounds, and print a Markdown table."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

from benchmarks.peers.speed import pytorch_runners, third_party_runners, trtship_runners
from benchmarks.peers.speed.jobs import MOSAICS, NO_TELEMETRY_ENVIRONMENT, prepare_job
from benchmarks.peers.speed.pytorch_runners import EAGER_RUNNER_NAME
from benchmarks.peers.speed.worker import SOURCE_IMAGE_SET, PeerJob, is_serial
from benchmarks.stages import print_stage_times
from trtship.bundle import Bundle

_IMAGE_SETS = (SOURCE_IMAGE_SET, *MOSAICS)


class SpeedWorkerProcess:
    """The worker.py subprocess of one runner. `owner` stops it."""

    def __init__(self, interpreter: str, module_name: str, runner_name: str, job: PeerJob, owner: ExitStack) -> None:
        self._stderr = owner.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        arguments = [module_name, runner_name, str(job.get_path("job.json"))]
        command, pipe = [interpreter, "-m", "benchmarks.peers.speed.worker", *arguments], subprocess.PIPE
        environment = {**os.environ, **NO_TELEMETRY_ENVIRONMENT, "YOLO_CONFIG_DIR": job.directory}
        self._process = owner.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=self._stderr, text=True, env=environment)
        )

    def run_image_set(self, set_name: str) -> tuple[list[int], list[float]]:
        """Return each image's top class id, and the seconds between consecutive results.

        Raises RuntimeError, with the last line of the worker's stderr, if the worker has exited.
        """
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):  # a worker that failed at startup is reported below
            os.write(self._process.stdin.fileno(), f"{set_name}\n".encode())
        if not (response := self._process.stdout.readline()):
            self._stderr.seek(0)
            raise RuntimeError(self._stderr.read().strip().rpartition("\n")[2])
        class_ids, timestamps = json.loads(response)
        return class_ids, np.diff(timestamps).tolist()


def start_workers(
    peer_python: str, job: PeerJob, owner: ExitStack
) -> tuple[dict[str, SpeedWorkerProcess], dict[str, list[int]]]:
    """Start and warm up every runner. Returns those that work, and their class ids for the source images, by name."""
    peer_names = (
        *(third_party_runners.GPU_RUNNERS if job.gpu else third_party_runners.CPU_RUNNERS),
        *third_party_runners.PORTABLE_RUNNERS,
    )
    started_workers = {
        name: SpeedWorkerProcess(interpreter, module.__name__.rpartition(".")[2], name, job, owner)
        for interpreter, module, names in (
            (sys.executable, pytorch_runners, pytorch_runners.PEER_RUNNERS),
            (peer_python, third_party_runners, peer_names),
            (sys.executable, trtship_runners, trtship_runners.PEER_RUNNERS),
        )
        for name in names
    }
    workers, class_ids = {}, {}
    for name, worker in started_workers.items():
        print(f"Starting: {name}", file=sys.stderr)
        try:
            class_ids[name], workers[name] = worker.run_image_set(SOURCE_IMAGE_SET)[0], worker
        except RuntimeError as error:
            print(f"Skipped {name}: {error}\n")
    return workers, class_ids


def compare_runners(peer_python: str, job: PeerJob, round_count: int) -> None:
    seconds = defaultdict[tuple[str, str], list[float]](list)
    with ExitStack() as owner:
        workers, class_ids = start_workers(peer_python, job, owner)
        for round_index, set_name in itertools.product(range(round_count), _IMAGE_SETS):
            print(f"Round {round_index + 1} of {round_count}: {set_name}", file=sys.stderr)
            for name in reversed(workers) if round_index % 2 else workers:
                seconds[name, set_name] += workers[name].run_image_set(set_name)[1]
    headings = [
        f"{set_name}, {np.mean([len(image) for image in job.read_images(set_name)]) / 1000:,.0f} kB"
        for set_name in _IMAGE_SETS
    ]
    print(f"Mean ms per image (speedup over eager PyTorch). The last two columns use {SOURCE_IMAGE_SET} images.\n")
    print(f"| | {' | '.join(headings)} | p99 ms | Top-class agreement |\n|---|{'---:|' * (len(headings) + 2)}")
    for name in workers:
        cells = []
        for set_name in _IMAGE_SETS:
            mean, eager_mean = np.mean(seconds[name, set_name]), np.mean(seconds[EAGER_RUNNER_NAME, set_name])
            cells.append(f"{1000 * mean:.2f} ({eager_mean / mean:.1f}x)")
        cells.append(f"{1000 * np.percentile(seconds[name, SOURCE_IMAGE_SET], 99):.1f}" if is_serial(name) else "")
        cells.append(f"{np.mean(np.equal(class_ids[name], class_ids[EAGER_RUNNER_NAME])):.0%}")
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python interpreter of the peers' environment")
    parser.add_argument("bundle", help="a bundle with an INT8 model, whose source model is still at its recorded path")
    parser.add_argument("images", type=Path, help="a directory of images")
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as job_directory:
        job, module = prepare_job(arguments.bundle, arguments.images, job_directory)
        compare_runners(arguments.python, job, arguments.rounds)
        print_stage_times(
            Bundle.open(job.bundle), module, job.read_images(SOURCE_IMAGE_SET), "cuda" if job.gpu else "cpu"
        )


if __name__ == "__main__":
    main()

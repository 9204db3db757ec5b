"""Compare the GPU path's host CPU time per image with an earlier revision's. It needs g++ and git, but no GPU.

    python -m benchmarks.host_overhead [--baseline REVISION] [--rounds N]

Each revision runs in its own process, through cuda-python, on a no-op driver and engine. The measurements are
interleaved. CPU time is summed over all threads, so it includes thread wake-ups.
"""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from benchmarks.host_overhead_worker import CASES
from tests.doubles.driver import build_test_driver
from trtship.runtime.cpu import describe_cpu

ROOT = Path(__file__).parents[1]
RELEASE_0_5_0 = "bf65a3b"


def start_worker(source_directory: Path, owner: ExitStack) -> "subprocess.Popen[str]":
    """Start a process that imports trtship from `source_directory`, with a test driver built for its kernels."""
    temporary_directory = owner.enter_context(tempfile.TemporaryDirectory())
    build_test_driver(temporary_directory, source_directory / "trtship/runtime/cuda")
    environment = {
        "LD_LIBRARY_PATH": temporary_directory,
        "PYTHONPATH": str(source_directory),
        "TRTSHIP_DISCARD_GPU_WORK": "1",
    }
    command, pipe = (
        [sys.executable, "-P", str(ROOT / "benchmarks/host_overhead_worker.py"), temporary_directory],
        subprocess.PIPE,
    )
    return owner.enter_context(
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | environment)
    )


def measure_case(worker: "subprocess.Popen[str]", case: str) -> float:
    assert worker.stdin and worker.stdout
    print(case, file=worker.stdin, flush=True)
    return float(json.loads(worker.stdout.readline()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", default=RELEASE_0_5_0, help="a git revision, or the directory of a checkout")
    parser.add_argument("--rounds", type=int, default=21)
    arguments, samples = parser.parse_args(), defaultdict[tuple[str, int], list[float]](list)
    with ExitStack() as owner:
        if not (baseline := Path(arguments.baseline).resolve()).is_dir():
            baseline = Path(owner.enter_context(tempfile.TemporaryDirectory()))
            archive = subprocess.check_output(["git", "archive", arguments.baseline, "trtship"], cwd=ROOT)
            owner.enter_context(tarfile.open(fileobj=io.BytesIO(archive))).extractall(baseline, filter="data")
        workers = [start_worker(directory, owner) for directory in (baseline, ROOT)]
        for round_index in range(arguments.rounds):
            for case in CASES:
                for index in (round_index % 2, 1 - round_index % 2):
                    samples[case, index].append(measure_case(workers[index], case))
    print(f"{describe_cpu()}. Median microseconds of CPU time per image, over {arguments.rounds} rounds.\n")
    print(f"| Case | {arguments.baseline} | Working tree | Ratio |\n|---|---:|---:|---:|")
    for case in CASES:
        baseline_us, current_us = (statistics.median(samples[case, index]) for index in (0, 1))
        print(f"| {case} | {baseline_us:.0f} | {current_us:.0f} | {current_us / baseline_us:.0%} |")


if __name__ == "__main__":
    main()

"""Run every check that needs a GPU: the tests, compute-sanitizer on the kernels, and the benchmarks.

    python -m benchmarks.gpu_check [--out DIRECTORY] [--dry-run] [BUNDLE...]

With no bundles it benchmarks a ResNet50 and a YOLOv5n with random weights, so it needs no network and no data.
The exit status is 0 only if every step ran and passed. summary.json, each step's log and each JSON benchmark report
are written to DIRECTORY.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import timm
import torch

from tests import networks
from tests.synthetic_images import write_images
from trtship.runtime.backends.tensorrt_library import list_installed_libraries
from trtship.runtime.cuda.driver import find_local_gpu

StepCommand = list[str | Path]

ROOT = Path(__file__).parents[1]
PYTEST: StepCommand = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
TRTSHIP: StepCommand = [sys.executable, "-m", "trtship"]
STEP_TIMEOUT_SECONDS = 600


def create_resnet50() -> torch.nn.Module:
    module: torch.nn.Module = networks.fit_batch_norms(timm.create_model("resnet50"), 224)
    return module


def create_yolov5n() -> torch.nn.Module:
    names = [f"class {index}" for index in range(80)]
    module: torch.nn.Module = networks.create_detector(width=16, size=320, names=names, objectness=-3)
    return module


def list_steps(
    output_directory: Path, temporary_directory: Path, bundles: Sequence[Path], dry_run: bool
) -> Iterator[tuple[str, StepCommand]]:
    """Yield each step's name and command. A dry run uses the test driver and the CPU, and skips the sanitizer."""
    kernel_tests: StepCommand = [*PYTEST, "tests/runtime/cuda/test_kernels.py"]
    yield "tests", [*kernel_tests, "--test-driver"] if dry_run else [*PYTEST, "-m", "gpu or cuda"]
    for tool in () if dry_run else ("memcheck", "racecheck", "initcheck", "synccheck"):
        sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        yield tool, [sanitizer, "--tool", tool, "--error-exitcode", "1", *kernel_tests]
    model_options: dict[Path, StepCommand] = {bundle: [] for bundle in bundles}
    images = write_images(temporary_directory / "images", 16)
    for factory in () if bundles else (create_resnet50, create_yolov5n):
        # The weights are saved, so that the benchmark's eager model matches the bundle.
        name, model = factory.__name__.removeprefix("create_"), f"{__file__}:{factory.__name__}"
        bundle, weights = temporary_directory / name, temporary_directory / f"{name}.pt"
        torch.save(factory().state_dict(), weights)
        yield (
            f"convert-{name}",
            [*TRTSHIP, "convert", model, "--weights", weights, "-o", bundle, "--calibration", images],
        )
        model_options[bundle] = ["--model", model]
    for bundle, options in model_options.items():
        if bundles and not dry_run:
            yield f"build-{bundle.stem}", [*TRTSHIP, "build", bundle]
        options = [*options, "--device", "cpu" if dry_run else "cuda"]
        for module in ("stages", "versus_pytorch"):
            yield f"{module}-{bundle.stem}", [sys.executable, "-m", f"benchmarks.{module}", bundle, images, *options]
        report_path = output_directory / f"bench-{bundle.stem}.json"
        yield f"bench-{bundle.stem}", [*TRTSHIP, "bench", bundle, *options, "--seconds", "0.5", "-o", report_path]


def run_step(command: StepCommand, log_path: Path) -> bool:
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}
    with log_path.open("w") as file:
        try:
            process = subprocess.run(
                command, stdout=file, stderr=file, cwd=ROOT, env=environment, timeout=STEP_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            print(error, file=file)
            return False
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="*", type=lambda name: Path(name).resolve())
    parser.add_argument("--out", type=lambda name: Path(name).resolve(), default="gpu-check")
    parser.add_argument("--dry-run", action="store_true")
    arguments, gpu = parser.parse_args(), find_local_gpu()
    if not (gpu or arguments.dry_run):
        sys.exit("No usable GPU was found, so no check was run. Run: trtship doctor")
    arguments.out.mkdir(parents=True, exist_ok=True)
    steps: dict[str, dict[str, int]] = {}
    summary = {"gpu": None if arguments.dry_run else vars(gpu), "tensorrt": list_installed_libraries(), "steps": steps}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, command in list_steps(arguments.out, Path(temporary_directory), arguments.bundles, arguments.dry_run):
            start, log_path = time.monotonic(), arguments.out / f"{name}.log"
            passed = run_step(command, log_path)
            steps[name] = {"passed": passed, "seconds": round(time.monotonic() - start)}
            print(f"{name}: {'passed' if passed else f'FAILED, see {log_path}'}", flush=True)
            (arguments.out / "summary.json").write_text(json.dumps(summary, indent=1))
    sys.exit(not all(step["passed"] for step in steps.values()))


if __name__ == "__main__":
    main()

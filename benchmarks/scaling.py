"""Measure each command's time and peak memory on a typical input and on 10x that input, and print a Markdown table.

    python -m benchmarks.scaling DATA_DIRECTORY [NAME...]

DATA_DIRECTORY has the layout that docs/benchmarks.md describes. The inputs are random crops of its COCO images.
With NAME, only the cases whose names contain a NAME are run.
"""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.scaling_inputs import ScalingInputs

REPOSITORY_ROOT = Path(__file__).parents[1]

# The subprocess reports its own peak RSS in KiB, because getrusage would include this process's peak.
PRELUDE_SCRIPT = f"""
import atexit, re, sys
sys.path.append({str(REPOSITORY_ROOT)!r})
atexit.register(lambda: print("\\nHWM", *re.findall(r"HWM:\\s*(\\d+)", open("/proc/self/status").read())))
"""
CLI_SCRIPT = """
from trtship.cli import main
main()
"""
READ_DATASET_SCRIPT = """
from pathlib import Path
from trtship.bundle import Bundle
from trtship.evaluation.datasets import read_dataset
read_dataset(Path(sys.argv[2]), Bundle.open(sys.argv[1]).manifest.description)
"""
PREDICT_SCRIPT = """
from pathlib import Path
import trtship
with trtship.load(sys.argv[1]) as model:
    for path in Path(sys.argv[2]).iterdir():
        model.predict(path.read_bytes())
"""


class ScalingCase(NamedTuple):
    base_size: int  # 0 for a command without a scalable input
    unit: str
    arguments: str  # with the placeholders of `ScalingInputs`
    script: str = CLI_SCRIPT


_MODEL_UNIT = "times YOLOv5n's weights"
_TRAIN_OPTIONS = "--epochs 1 --overwrite"
CASES = {
    "`--help`": ScalingCase(0, "", "--help"),
    "`doctor`": ScalingCase(0, "", "doctor"),
    "`inspect`": ScalingCase(0, "", "inspect bundle"),
    "`export`": ScalingCase(1, _MODEL_UNIT, "export {network} -o exported{size} --size 640"),
    "`build`": ScalingCase(1, _MODEL_UNIT, "build exported{size} --target rtx2080ti"),
    "`calibrate`, a directory": ScalingCase(300, "images", "calibrate copy {images}"),
    "`calibrate --count`": ScalingCase(128, "images", "calibrate copy {images} --count {size}"),
    "`check --data`": ScalingCase(100, "images", "check copy --data {coco}"),
    "`evaluate`": ScalingCase(300, "images", "evaluate bundle {coco}"),
    "`diagnose`": ScalingCase(300, "images", "diagnose bundle {images}"),
    "`bench --data --report`": ScalingCase(50, "images", "bench bundle --data {coco} --seconds 0.3 --report out.html"),
    "`predict`, a directory": ScalingCase(300, "images", "predict bundle {images} -o rows"),
    "`predict`, a tar": ScalingCase(300, "images", "predict bundle {tar} -o rows"),
    "`predict --ray`": ScalingCase(300, "images", "predict bundle {images} -o rows --ray"),
    "`Model.predict`": ScalingCase(300, "calls", "bundle {images}", PREDICT_SCRIPT),
    "`train`, a classifier's epoch": ScalingCase(
        100, "images", "train resnet18 {classes} -o classifier --size 112 " + _TRAIN_OPTIONS
    ),
    "`train`, a detector's epoch": ScalingCase(
        100, "images", "train yolov5n {yolo} -o detector --size 160 " + _TRAIN_OPTIONS
    ),
    "Reading COCO": ScalingCase(3000, "images", "bundle {coco}", READ_DATASET_SCRIPT),
    "Reading VOC": ScalingCase(3000, "images", "bundle {voc}", READ_DATASET_SCRIPT),
    "Reading YOLO": ScalingCase(3000, "images", "bundle {yolo}", READ_DATASET_SCRIPT),
}


def measure_script(script: str, arguments: Sequence[str]) -> tuple[float, int]:
    """Run `script` in a new process, and return its seconds and peak MiB. Exits if the script fails."""
    command, start = [sys.executable, "-c", PRELUDE_SCRIPT + script, *arguments], time.perf_counter()
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start, int(process.stdout.rpartition("HWM")[2]) // 1024


def print_case_row(name: str, case: ScalingCase, data_directory: Path, labels: Sequence[str]) -> None:
    cells = [f"{case.base_size:,} {case.unit}" if case.base_size else ""]
    for size in sorted({case.base_size, 10 * case.base_size}):
        arguments = case.arguments.format_map(ScalingInputs(data_directory, size, labels)).split()
        seconds, peak_mib = measure_script(case.script, arguments)
        cells += [f"{seconds:.1f}", str(peak_mib)]
    if not case.base_size:
        cells += ["", ""]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    data_directory = arguments.data_directory.resolve()
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        checkpoint, calibration = data_directory / "weights/yolov5n.pt", data_directory / "coco128/images/train2017"
        measure_script(CLI_SCRIPT, ["convert", str(checkpoint), "-o", "bundle", "--calibration", str(calibration)])
        shutil.copytree("bundle", "copy")  # for the commands that modify their bundle
        labels = json.loads(Path("bundle/manifest.json").read_text())["description"]["labels"]
        print("| | Base size | Seconds | Peak MiB | 10x: seconds | 10x: peak MiB |\n|---|---|---:|---:|---:|---:|")
        for name, case in CASES.items():
            if not arguments.names or any(substring in name for substring in arguments.names):
                print_case_row(name, case, data_directory, labels)


if __name__ == "__main__":
    main()

"""The `demo` workflow: convert a pretrained classifier, run it on the sample images and benchmark it."""

import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from trtship.benchmarks.eager import EagerRunner
from trtship.benchmarks.report import BenchmarkReport
from trtship.benchmarks.run import bench
from trtship.conversion import convert
from trtship.engines.builder import build
from trtship.engines.targets import can_build_locally
from trtship.export.samples import get_sample_image_paths
from trtship.export.sources.registry import load_model
from trtship.runtime import Classes, load

log = logging.getLogger(__name__)

_MODEL_NAME = "timm/resnet18.a1_in1k"
_BUILD_TARGET = "rtx2080ti"


@dataclass(frozen=True)
class DemoResult:
    image_paths: list[Path]
    predictions: dict[str, list[Classes]]  # one result per image, keyed by backend and precision
    benchmark: BenchmarkReport


def run_demo(bundle_path: Path) -> DemoResult:
    """Write the demo bundle to `bundle_path`, and compare each of its precisions with eager PyTorch."""
    image_paths = get_sample_image_paths()
    log.info("The demo has only %d sample images, so expect a warning that INT8 is not the default.", len(image_paths))
    with tempfile.TemporaryDirectory() as calibration_directory:
        for image_path in image_paths:
            shutil.copy(image_path, calibration_directory)
        bundle = convert(_MODEL_NAME, bundle_path, calibration=calibration_directory, target=_BUILD_TARGET)
    if can_build_locally():
        build(bundle_path)
    eager_runner = EagerRunner(load_model(_MODEL_NAME).module, bundle.manifest.description)
    predictions = {"eager PyTorch": eager_runner.predict_batch(image_paths)}
    for precision in bundle.manifest.precisions:
        with load(bundle_path, precision=precision) as model:
            predictions[str(model.choice)] = model.predict_batch(image_paths)
    benchmark = bench(bundle_path, batch_sizes=(1,), seconds=1)
    return DemoResult(image_paths, cast("dict[str, list[Classes]]", predictions), benchmark)

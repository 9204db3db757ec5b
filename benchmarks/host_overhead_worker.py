"""The subprocess of host_overhead.py, which runs against the working tree or an earlier revision such as 0.5.0.

It therefore uses bundle format 1 and, apart from DEFAULT_MAX_BATCH, only the public API. For each case name on stdin,
it prints the microseconds of CPU time per image.
"""

import hashlib
import importlib
import io
import json
import sys
import time
from collections import deque
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import cv2
import numpy as np
from PIL import Image


class OverheadCase(NamedTuple):
    task: str
    method: str
    size: tuple[int, int]
    as_jpeg: bool
    image_count: int


CASES = {
    "Detector, `stream` of 16x16 JPEGs": OverheadCase("detect", "stream", (16, 16), True, 4000),
    "Detector, `predict` of a 640x480 array": OverheadCase("detect", "predict", (640, 480), False, 2000),
    "Detector, `stream` of 640x480 JPEGs": OverheadCase("detect", "stream", (640, 480), True, 300),
    "Classifier, `stream` of 16x16 JPEGs": OverheadCase("classify", "stream", (16, 16), True, 4000),
    "Classifier, `predict` of a 640x480 array": OverheadCase("classify", "predict", (640, 480), False, 2000),
}
# The shapes of YOLOv5n and ResNet50: resize, size, resize_to, class count and head.
_LEVELS = [{"stride": stride, "anchors": [[stride, stride]] * 3} for stride in (8, 16, 32)]
_MODELS = {
    "detect": ("letterbox", 640, 640, 80, {"kind": "anchors", "levels": _LEVELS}),
    "classify": ("crop", 224, 256, 1000, None),
}


def install_null_tensorrt() -> None:
    """Replace the tensorrt module with a mock. Its calls all precede graph capture, so none of them is timed."""
    module = MagicMock(__spec__=ModuleSpec("tensorrt", None), __version__="0", ILogger=type("ILogger", (), {}))
    engine = module.Runtime().deserialize_cuda_engine()
    engine.device_memory_size_v2, engine.num_optimization_profiles = 1, 1
    engine.get_tensor_dtype.return_value = module.float32
    engine.get_tensor_format.return_value = module.TensorFormat.LINEAR
    sys.modules["tensorrt"] = module


def get_default_max_batch() -> int:
    try:
        module = importlib.import_module("trtship.engines.targets")
    except ModuleNotFoundError:
        module = importlib.import_module("trtship.export.engine")  # its location in release 0.5.0
    return int(module.DEFAULT_MAX_BATCH)


@cache
def load_model(task: str, directory: Path) -> Any:
    """Write a bundle with a placeholder engine under `directory`, load it, and warm it up."""
    import trtship

    (resize, size, resize_to, class_count, head), plan = _MODELS[task], "engines/fp16.sm75.tensorrt.plan"
    preprocessing = {"resize": resize, "size": size, "resize_to": resize_to, "interpolation": "bilinear"}
    engine = {
        "precision": "fp16",
        "library": "tensorrt",
        "version": "0",
        "sm": 75,
        "max_batch": get_default_max_batch(),
    }
    manifest = {
        "format_version": 1,
        "description": {
            "labels": list(map(str, range(class_count))),
            "preprocessing": preprocessing | {"mean": [0, 0, 0], "std": [1, 1, 1]},
            "head": head,
            "probabilities": False,
            "synsets": [],
        },
        "source": {"model": None, "weights": None},
        "files": {plan: {"sha256": hashlib.sha256(b"0").hexdigest(), "size": 1, "made_from": None, "engine": engine}},
        "default_precision": "fp16",
    }
    (bundle := directory / task).joinpath("engines").mkdir(parents=True)
    (bundle / plan).write_bytes(b"0")
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    model = trtship.load(bundle, backend="tensorrt", precision="fp16")
    model.warm_up()
    return model


def create_image(case: OverheadCase) -> Any:
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8), case.size)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue() if case.as_jpeg else pixels


def measure_case(case: OverheadCase, directory: Path) -> float:
    model, images = load_model(case.task, directory), [create_image(case)] * case.image_count
    start = time.process_time()
    results = model.stream(iter(images)) if case.method == "stream" else map(model.predict, images)
    deque(map(len, results), maxlen=0)  # len() raises on a Failure, so a failed image cannot go unnoticed
    return 1e6 * (time.process_time() - start) / case.image_count


if __name__ == "__main__":
    install_null_tensorrt()
    for line in sys.stdin:
        print(measure_case(CASES[line.strip()], Path(sys.argv[1])), flush=True)

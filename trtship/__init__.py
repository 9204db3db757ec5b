"""Convert PyTorch image models to ONNX graphs and TensorRT engines, and run them with a lightweight runtime."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtship.batch.discovery import predict_files
from trtship.errors import BackendError, BudgetError, BundleError, ImageError, TrtshipError
from trtship.runtime import Classes, Detections, Failure, Model, Screen, Tensors, load

if TYPE_CHECKING:
    from trtship.benchmarks.run import bench
    from trtship.calibration.workflow import calibrate, check
    from trtship.conversion import convert
    from trtship.evaluation.diagnosis import diagnose
    from trtship.evaluation.report import evaluate
    from trtship.training.run import train

__version__ = "0.6.0"
__all__ = [
    "BackendError",
    "BudgetError",
    "BundleError",
    "Classes",
    "Detections",
    "Failure",
    "ImageError",
    "Model",
    "Screen",
    "Tensors",
    "TrtshipError",
    "bench",
    "calibrate",
    "check",
    "convert",
    "diagnose",
    "evaluate",
    "load",
    "predict_files",
    "train",
]

# ONNX Runtime and huggingface_hub read these variables at import time. The imports above load neither library.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# These functions need optional dependencies, so their modules are imported on first access.
_LAZY_MODULES = {
    "bench": "trtship.benchmarks.run",
    "calibrate": "trtship.calibration.workflow",
    "check": "trtship.calibration.workflow",
    "convert": "trtship.conversion",
    "diagnose": "trtship.evaluation.diagnosis",
    "evaluate": "trtship.evaluation.report",
    "train": "trtship.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'trtship' has no attribute {name!r}")
    from trtship.extras import translate_import_errors

    with translate_import_errors():
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)

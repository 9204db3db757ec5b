"""Prints the table in docs/models.md. Finished rows are cached in DIRECTORY, so an interrupted run resumes.

python -m benchmarks.peers.zoo DIRECTORY [FILTER...]    # only the files whose names contain a FILTER
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch

import trtship
from benchmarks.peers.zoo.yolo_files import write_ultralytics_file, write_yolov5_checkpoint, write_yolov5_onnx
from trtship.bundle import Bundle, Precision, QuantizationTarget
from trtship.engines.builder import build
from trtship.export.samples import load_sample_inputs
from trtship.graphs.runner import GraphRunner
from trtship.models.architectures import ARCHITECTURES
from trtship.runtime.parity import compute_output_error

DATA_DIRECTORY = Path(os.environ.get("TRTSHIP_DATA") or "../shared/data").resolve()
YOLOV5_PATH = DATA_DIRECTORY / "weights/yolov5n.pt"
YOLOV8_PATH = DATA_DIRECTORY / "weights/yolov8n_coco_dequantized.onnx"
_RANDOM_INIT_ARCHITECTURES = ("alexnet", "googlenet", "vgg16", "yolov5s")  # no pretrained weights on Hugging Face
_CALIBRATION_IMAGE_COUNT = 32
_TRAINING_FILES_PER_DIRECTORY = 8

# The model's filename, the function that writes the file, and the options for `trtship.convert`.
ZooEntry = tuple[str, Callable[[Path], object], dict[str, Any]]


def _write_trained_checkpoint(architecture: str, size: int | None, path: Path) -> None:
    """Train for one step on a few images, which is enough to produce a valid checkpoint."""
    dataset_directory = DATA_DIRECTORY / ("fire_voc" if "yolo" in architecture else "hymenoptera/train")
    subset_directory = path.with_suffix(".subset")
    for directory in dataset_directory.iterdir():
        (subset_directory / directory.name).mkdir(parents=True, exist_ok=True)
        for file in sorted(directory.iterdir())[:_TRAINING_FILES_PER_DIRECTORY]:
            shutil.copyfile(file, subset_directory / directory.name / file.name)
    pretrained = architecture not in _RANDOM_INIT_ARCHITECTURES
    weight_options = {"weights": YOLOV5_PATH} if architecture == "yolov5n" else {"pretrained": pretrained}
    trtship.train(architecture, subset_directory, path, epochs=1, size=size, overwrite=True, **weight_options)


def _write_exported_program(path: Path, **options: Any) -> None:
    module = timm.create_model("resnet18.a1_in1k", pretrained=True, **options).eval()
    torch.export.save(torch.export.export(module, (torch.zeros(1, 3, 224, 224),)), path)


def _iterate_entries(directory: Path) -> Iterator[ZooEntry]:
    for name in ARCHITECTURES:
        yield f"{name}.safetensors", partial(_write_trained_checkpoint, name, None), {}
    yield "swin-yolov5-640.safetensors", partial(_write_trained_checkpoint, "swin-yolov5", 640), {}
    for scale in "smlx":
        yield f"yolov5{scale}.pt", partial(write_yolov5_checkpoint, f"yolov5{scale}"), {}
    yield "yolov5n6.pt", partial(write_yolov5_checkpoint, "hub/yolov5n6"), {}
    yield "yolov5s-focus-spp.pt", partial(write_yolov5_checkpoint, "yolov5s", focus=True), {}
    yield "yolov5n-coco.onnx", partial(write_yolov5_onnx, YOLOV5_PATH, size=640), {}
    yield "yolov5n6-export.onnx", partial(write_yolov5_onnx, directory / "yolov5n6.pt", dynamic=True), {}
    yield "yolov5s-focus-spp-export.onnx", partial(write_yolov5_onnx, directory / "yolov5s-focus-spp.pt"), {}
    yield "yolov8n-coco.onnx", partial(shutil.copyfile, YOLOV8_PATH), {}
    yield "yolov8n-coco.pt", partial(write_ultralytics_file, "yolov8n", weights=YOLOV8_PATH), {}
    for name in ("yolo11n.onnx", "yolo11n.pt", "yolo11n-cls.pt", "yolo11n-seg.onnx"):
        yield name, partial(write_ultralytics_file, Path(name).stem), {}
    options = {"normalization": "imagenet"}  # a .pt2 file records no preprocessing
    yield "resnet18.pt2", _write_exported_program, options
    yield "resnet18-multi-label.pt2", _write_exported_program, options | {"task": "multi-label"}
    yield "resnet18-features.pt2", partial(_write_exported_program, features_only=True), options


def _measure_model(model_path: Path, options: dict[str, Any]) -> str:
    """Convert, calibrate and build the model. Return its table row, without the filename column."""
    images = DATA_DIRECTORY / ("coco128" if "yolo" in model_path.name else "imagenet/calibration")
    bundle = trtship.convert(
        model_path, f"{model_path}.bundle", calibration=images, count=_CALIBRATION_IMAGE_COUNT, target="sm75", **options
    )
    spec, errors = bundle.manifest.description, []
    batch = load_sample_inputs(spec.preprocessing)[0]
    expected = GraphRunner(bundle.read("model.onnx"))(batch)
    for filename in ("model.fp16.onnxruntime.onnx", "model.int8.openvino.onnx"):
        actual = GraphRunner(bundle.read(filename), simulate_int8=True)(batch)
        errors.append(f"{compute_output_error(expected, actual, spec):.2%}")
    int8_fraction = json.loads(bundle.read("calibration.json"))["forms"][QuantizationTarget.TENSORRT]["int8_share"]
    build(bundle.path, precision=Precision.INT8, target="sm86")
    records = Bundle.open(bundle.path).manifest.files.values()
    plan_bytes = {record.engine.precision: record.size for record in records if record.engine}
    plan_sizes = ", ".join(f"{plan_bytes[precision] / 1e6:.0f}" for precision in (Precision.FP16, Precision.INT8))
    head_kind = spec.head.kind if spec.head else "classes"
    return f"{spec.preprocessing.height} | {head_kind} | {' | '.join(errors)} | {int8_fraction:.0%} | {plan_sizes}"


def main(directory: Path, filters: list[str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    has_failures = False
    for filename, write_model, options in _iterate_entries(directory):
        model_path, row_path = directory / filename, directory / f"{filename}.row"
        if filters and not any(substring in filename for substring in filters):
            continue
        try:
            if not row_path.exists():
                if not model_path.exists():
                    write_model(model_path)
                row_path.write_text(_measure_model(model_path, options))
            print(f"| `{filename}` | {row_path.read_text()} |", flush=True)
        except trtship.TrtshipError as error:
            has_failures = True
            print(f"| `{filename}` | FAILED: {error} |", flush=True)
    sys.exit(has_failures)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

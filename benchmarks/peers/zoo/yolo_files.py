"""Writing YOLO checkpoints and ONNX files with the upstream yolov5 and ultralytics packages."""

import os
import shutil
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import torch
import yaml
from torch import nn

from trtship.bundle import InputSpec
from trtship.export.samples import load_sample_inputs

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false")
INPUT_SIZE = 320


def _fit_batch_norms(model: Any) -> Any:
    """Fit the batch norm statistics of a randomly initialized `model` to the sample images."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):  # a deep random network amplifies errors unless it is nearly linear
            norm.momentum, norm.eps = 1.0, 0.02
            nn.init.constant_(norm.weight, 0.5)
            nn.init.constant_(norm.bias, 0.5)
    with torch.no_grad():
        model.train()(torch.from_numpy(np.concatenate(load_sample_inputs(InputSpec.for_yolo(INPUT_SIZE)))))
    return model.eval()


def write_yolov5_checkpoint(config_name: str, path: Path, *, focus: bool = False) -> None:
    """Save a model with random weights. `focus` selects the Focus stem and the SPP layer of YOLOv5 v5.0."""
    from yolov5.models.yolo import DetectionModel

    config = yaml.safe_load((resources.files("yolov5") / "models" / f"{config_name}.yaml").read_text())
    if focus:
        config["backbone"][0][2:] = ["Focus", [64, 3]]
        config["backbone"][8:] = [[-1, 1, "SPP", [1024, [5, 9, 13]]], [-1, 3, "C3", [1024, False]]]
    torch.manual_seed(0)
    torch.save({"model": _fit_batch_norms(DetectionModel(config, nc=3)).half(), "opt": {"imgsz": INPUT_SIZE}}, path)


def write_yolov5_onnx(checkpoint_path: Path, path: Path, size: int = INPUT_SIZE, *, dynamic: bool = False) -> None:
    from yolov5 import export

    checkpoint_copy = shutil.copyfile(checkpoint_path, path.with_suffix(".pt"))
    # yolov5 assumes the older defaults of torch.load and torch.onnx.export, and looks up every path on a model hub.
    with (
        mock.patch("yolov5.models.experimental.attempt_download", str),
        mock.patch.object(torch, "load", partial(torch.load, weights_only=False)),
        mock.patch.object(torch.onnx, "export", partial(torch.onnx.export, dynamo=False)),
    ):
        export.run(weights=checkpoint_copy, imgsz=(size, size), include=["onnx"], dynamic=dynamic)


def write_ultralytics_file(config_name: str, path: Path, weights: Path | None = None, *, dynamic: bool = False) -> None:
    """Write a .pt or an .onnx file, by the suffix of `path`. `weights` is an ONNX export of the same architecture."""
    from ultralytics import YOLO

    torch.manual_seed(0)
    yolo, size = YOLO(f"{config_name}.yaml"), 640 if weights else INPUT_SIZE
    if weights:
        proto = onnx.load(weights)
        state = {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in proto.graph.initializer}
        assert not yolo.model.fuse().load_state_dict(state, strict=False).missing_keys
        yolo.model.names = yaml.safe_load(next(entry.value for entry in proto.metadata_props if entry.key == "names"))
    else:
        _fit_batch_norms(yolo.model)
    yolo.ckpt = {"train_args": {"imgsz": size, "task": yolo.task}}
    yolo.save(checkpoint_path := path.with_suffix(".pt"))
    if path.suffix == ".onnx":
        YOLO(checkpoint_path).export(format="onnx", imgsz=size, dynamic=dynamic)

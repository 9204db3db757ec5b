"""Export of YOLO models: ONNX files that include box decoding, Ultralytics checkpoints, and YOLOv5 forks."""

import sys
import types
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import trtship
from tests import networks
from tests.synthetic_images import create_noise
from trtship.benchmarks.eager import EagerRunner
from trtship.benchmarks.tasks.detection import decode_head
from trtship.bundle import DecodedBoxHead, DflHead, ModelSpec
from trtship.errors import ExportError
from trtship.export.export_source import open_source
from trtship.export.options import ExportOptions
from trtship.export.sources.registry import load_model

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")

SIZE, IMAGE = 64, create_noise(3, 64, 64)
DFL_HEAD = DflHead((8, 16), reg_max=4)


class DecodingYolov5(nn.Module):
    """Decodes boxes in YOLOv5's (level, anchor, y, x) order. A `center_scale` other than 1 makes them incorrect."""

    def __init__(self, center_scale=1.0):
        super().__init__()
        self.network, self.center_scale = networks.create_detector(objectness=0), center_scale

    def forward(self, x):
        raw_outputs = self.network(x)
        levels = decode_head(raw_outputs, networks.HEAD).split(
            [2 * (SIZE // stride) ** 2 for stride in (8, 16, 32)], dim=1
        )
        rows = torch.cat([level.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) for level in levels], dim=1)
        return torch.cat([rows[..., :2] * self.center_scale, rows[..., 2:]], dim=2), *raw_outputs


class StubDflDetect(nn.Module):
    reg_max, f, i = DFL_HEAD.reg_max, -1, 1

    def __init__(self, class_count):
        super().__init__()
        self.stride = torch.tensor(DFL_HEAD.strides)
        self.cv2, self.cv3 = (
            nn.ModuleList(nn.Conv2d(3, channels, stride, stride) for stride in DFL_HEAD.strides)
            for channels in (16, class_count)
        )

    def forward(self, levels):
        raw_outputs = [
            torch.cat([box_conv(x), class_conv(x)], 1)
            for box_conv, class_conv, x in zip(self.cv2, self.cv3, levels, strict=True)
        ]
        rows = decode_head(raw_outputs, DFL_HEAD)
        return torch.cat([rows[..., :4], rows[..., 5:]], dim=2).transpose(1, 2)


class StubYolov8(nn.Module):
    def __init__(self, class_count=3):
        super().__init__()
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Conv2d(3, 3, 1), StubDflDetect(class_count))
        self.names = {index: f"class {index}" for index in range(class_count)}

    def forward(self, x):
        return self.model[1]([self.model[0](x)] * 2)

    def fuse(self, verbose):
        return self


def export_with_metadata(module, path, **metadata):
    torch.onnx.export(module.eval(), (torch.zeros(1, 3, SIZE, SIZE),), path, opset_version=14, dynamo=False)
    model = onnx.load(path)
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def assert_same_detections(bundle, module, head):
    """Compare `bundle` with the eager `module`, whose own decoded output has the layout of `head`."""
    spec = bundle.manifest.description
    (expected,) = EagerRunner(module, ModelSpec(spec.labels, spec.preprocessing, head)).predict_batch([IMAGE])
    for backend in ("onnxruntime", "openvino"):
        actual = trtship.load(bundle.path, precision="fp32", backend=backend, device="cpu").predict(IMAGE)
        assert actual.labels == expected.labels and len(actual) > 3
        np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)


def test_yolov5_onnx_head_is_detected_with_anchors_and_labels(tmp_path):
    module = DecodingYolov5()
    bundle = trtship.convert(
        export_with_metadata(module, tmp_path / "m.onnx", names=str(networks.CLASSES)), tmp_path / "b"
    )
    spec = bundle.manifest.description
    assert (spec.head, list(spec.labels)) == (networks.HEAD, networks.CLASSES)
    assert_same_detections(bundle, module, DecodedBoxHead(168, False, True))


@pytest.mark.parametrize("class_count", [3, 16])  # with 16, the box and class outputs have the same shape
def test_yolov8_onnx_head_is_detected_and_quantized(tmp_path, images, class_count):
    module = StubYolov8(class_count)
    path = export_with_metadata(module, tmp_path / "m.onnx", names=str(module.names))
    bundle = trtship.convert(path, tmp_path / "b", calibration=images if class_count == 3 else None)
    assert bundle.manifest.description.head == DFL_HEAD and bundle.manifest.description.labels[2] == "class 2"
    assert "Softmax" not in {node.op_type for node in onnx.load(bundle.path / "model.onnx").graph.node}
    assert_same_detections(bundle, module, DecodedBoxHead(80, True, False))
    assert class_count == 16 or all(check.agreement > 0.9 for check in bundle.manifest.checks)


@pytest.mark.parametrize("names", ["__import__('os').abort()", "{1: 'a'}", "['a']", "[" * 5000])
def test_invalid_names_metadata_falls_back_to_class_indices(tmp_path, names):
    assert load_model(export_with_metadata(StubYolov8(), tmp_path / "m.onnx", names=names)).labels.names == (
        "0",
        "1",
        "2",
    )


def test_decoding_is_kept_for_unverified_head_or_raw_task(tmp_path):
    assert load_model(export_with_metadata(DecodingYolov5(center_scale=1.05), tmp_path / "m.onnx")).head is None
    path = export_with_metadata(StubYolov8(), tmp_path / "m.onnx", stride="16")
    spec = open_source(path, tmp_path / "b", ExportOptions(task="raw")).manifest.description
    assert (spec.outputs, spec.preprocessing.resize) == ({"output0": (7, 80)}, "letterbox")


def save_with_class_names(checkpoint, path, qualified_names):
    """Pickle each class in `qualified_names` under its name there. Return the stub Python modules that define them."""
    stub_modules = {
        name: types.ModuleType(name)
        for qualified_name in qualified_names.values()
        for name in (qualified_name.rsplit(".", depth)[0] for depth in range(1, qualified_name.count(".") + 1))
    }
    for layer in checkpoint["model"].modules():
        if qualified_name := qualified_names.get(type(layer)):
            module_name, _, class_name = qualified_name.rpartition(".")
            layer.__class__ = type(class_name, (type(layer),), {"__module__": module_name})
            setattr(stub_modules[module_name], class_name, type(layer))
    with mock.patch.dict(sys.modules, stub_modules):
        torch.save(checkpoint, path)
    return stub_modules


class StubTrainingArguments(nn.Module):
    def __reduce__(self):  # pickles like the SimpleNamespace in a checkpoint of an unfinished run
        return type(self), (), {"epochs": 3}


def test_ultralytics_checkpoint_requires_package_and_blocks_constructors(tmp_path, monkeypatch):
    qualified_names = {
        StubYolov8: "ultralytics.nn.tasks.DetectionModel",
        StubDflDetect: "ultralytics.nn.modules.head.Detect",
        StubTrainingArguments: "ultralytics.utils.IterableSimpleNamespace",
    }
    module, path = StubYolov8(), tmp_path / "best.pt"
    module.args = StubTrainingArguments()
    stub_modules = save_with_class_names({"model": module, "train_args": {"imgsz": 60}}, path, qualified_names)
    for name in stub_modules:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ExportError, match="requires the ultralytics package"):
        load_model(path)
    sys.modules.update(stub_modules)
    bundle = trtship.convert(path, tmp_path / "b")
    assert (bundle.manifest.description.head, bundle.manifest.description.preprocessing.height) == (DFL_HEAD, SIZE)
    assert_same_detections(bundle, StubYolov8(), DecodedBoxHead(80, True, False))

    class ConstructorPayload:
        def __reduce__(self):
            return stub_modules["ultralytics.nn.tasks"].DetectionModel, (3,)

    torch.save({"model": ConstructorPayload()}, path)
    with pytest.raises(ExportError, match="could execute code"):
        load_model(path)


class StubYolov5Fork(StubYolov8):
    """Returns decoded boxes and per-level tensors, as YOLOv5 does."""

    def __init__(self):
        super().__init__()
        self.model[-1].anchors = None

    def forward(self, x):
        return super().forward(x), [x, x]


def test_yolov5_fork_converts_from_factory_with_pickled_weights(tmp_path):
    trained = StubYolov5Fork()
    nn.init.constant_(trained.model[0].bias, 0.5)
    trained.names = networks.CLASSES
    qualified_names = {StubYolov5Fork: "models.yolo.ForkModel", StubDflDetect: "models.common.Detect"}
    save_with_class_names({"model": trained, "opt": {"imgsz": SIZE}}, tmp_path / "best.pt", qualified_names)
    (tmp_path / "fork.py").write_text("from tests.export.test_yolo_family import StubYolov5Fork")
    with pytest.raises(ExportError, match=r"references models\..*file\.py:factory"):
        load_model(tmp_path / "best.pt")
    bundle = trtship.convert(f"{tmp_path}/fork.py:StubYolov5Fork", tmp_path / "b", weights=tmp_path / "best.pt")
    assert list(bundle.manifest.description.labels) == networks.CLASSES
    trained.forward = lambda x: StubYolov5Fork.forward(trained, x)[0]
    assert_same_detections(bundle, trained, DecodedBoxHead(80, True, False))

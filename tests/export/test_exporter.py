import numpy as np
import onnx
import pytest
import timm
import torch
from torch import nn

import trtship
from tests import networks
from tests.export.modules import ConvThenFunction
from tests.synthetic_images import create_scene
from trtship.bundle import InputSpec, ModelSpec
from trtship.errors import ExportError, ParityError
from trtship.export import exporter
from trtship.graphs.runner import GraphRunner
from trtship.runtime.parity import TOLERANCE, compute_output_error


def test_swin_graph_has_dynamic_batch_and_no_source_paths(tmp_path):
    torch.manual_seed(0)
    swin = timm.models.SwinTransformer(
        img_size=32, embed_dim=8, depths=(2, 2), num_heads=(1, 2), window_size=4, num_classes=5
    ).eval()
    content = trtship.convert(swin, tmp_path / "b", size=32, normalization="imagenet").read("model.onnx")
    for batch_size in (1, 3, 5):
        batch = torch.randn(batch_size, 3, 32, 32)
        np.testing.assert_allclose(GraphRunner(content)(batch.numpy())[0], swin(batch).detach(), atol=1e-4)
    assert b".py" not in content


def test_parity_check_rejects_graph_that_reorders_batch(tmp_path, monkeypatch):
    trace_module, reordering_module = exporter.trace_module, ConvThenFunction(lambda x: x.mean((2, 3)).flip(0))
    monkeypatch.setattr(exporter, "trace_module", lambda _, spec: trace_module(reordering_module, spec))
    with pytest.raises(
        ParityError, match=r"ONNX stage .* differs from PyTorch .* at batch size 3.* diverge at forward\(\)"
    ):
        trtship.convert(ConvThenFunction(lambda x: x.mean((2, 3))), tmp_path / "b", size=16, normalization="imagenet")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (
            lambda x: torch.special.bessel_j0(x).mean((2, 3)),
            {},
            r"operator .*bessel_j0 is not supported by the ONNX exporter",
        ),
        (lambda x: x.mean((2, 3)) if x.sum() > 0 else x.amax((2, 3)), {}, "must not branch"),
        (lambda x: x, {"task": "classify"}, r"returns \(batch, 4, 14, 14\)"),
        (lambda x: x, {"labels": list("abcd")}, "pass --task raw"),
        (lambda x: x.sum(0), {}, "first axis must be the batch"),
        (lambda x: x.mean((1, 2, 3))[:, None], {}, "Pass --task multi-label"),
        (lambda x: x.mean((2, 3)), {"labels": ["a", "b"]}, "2 labels, but the model has 4"),
        (lambda x: x.flatten(2), {"task": "detect"}, "Pass --labels"),
        (lambda x: x.mean((2, 3)), {"normalization": None, "mean": (124, 116, 104), "std": 58}, "Divide them by 255"),
    ],
)
def test_failed_export_leaves_existing_bundle_unchanged(bundle, snapshot, function, options, message):
    before = snapshot(bundle.parent)
    with pytest.raises(ExportError, match=message):
        trtship.convert(ConvThenFunction(function), bundle, size=16, **{"normalization": "imagenet"} | options)
    assert snapshot(bundle.parent) == before


def test_output_error_has_minimum_norm_for_near_zero_logits():
    spec = ModelSpec(("a", "b"), InputSpec.for_yolo(32))
    logits, tolerance = np.array([[0.002, -0.002]], np.float32), TOLERANCE["fp16"]
    assert (
        compute_output_error([logits], [logits + 0.001], spec)
        < tolerance
        < compute_output_error([logits], [logits * 30], spec)
    )


class SingleBoxDetector(nn.Module):
    """Returns `box_count` decoded boxes with 80 classes, of which only one has a nonzero score."""

    def __init__(self, box_count, boxes_last):
        super().__init__()
        rows = torch.zeros(box_count, 84)
        rows[7, :4], rows[7, 4 + 79] = torch.tensor([8, 8, 4, 4]), 0.9
        self.rows = nn.Buffer(rows.T.contiguous() if boxes_last else rows)

    def forward(self, x):
        return self.rows * (1 + 0 * x.mean((1, 2, 3))[:, None, None])


@pytest.mark.parametrize(("box_count", "boxes_last"), [(8400, True), (8400, False), (20, True), (84, False)])
def test_decoded_box_layout_is_inferred_and_recorded(tmp_path, box_count, boxes_last):
    options = {
        "task": "detect",
        "size": 16,
        "normalization": "unit",
        "labels": [f"class {index}" for index in range(80)],
    }
    options["box_format"] = "cxcywh"
    if box_count == 84:
        with pytest.raises(ExportError, match="Pass --boxes-last or --boxes-first"):
            trtship.convert(SingleBoxDetector(box_count, boxes_last), tmp_path / "b", **options)
        options["boxes_last"] = boxes_last
    bundle = trtship.convert(SingleBoxDetector(box_count, boxes_last), tmp_path / "b", **options)
    assert bundle.manifest.description.head.boxes_last == boxes_last
    detections = trtship.load(bundle.path, device="cpu").predict(create_scene(0, 16, 16))
    assert (detections.xyxy.tolist(), detections.labels) == ([[6, 6, 10, 10]], ["class 79"])


def test_yolov5_graph_ends_at_raw_head(detector_bundle):
    graph = onnx.load(detector_bundle / "model.onnx").graph
    producers = {output: node for node in graph.node for output in node.output}
    assert [producers[producers[output.name].input[0]].op_type for output in graph.output] == ["Conv"] * 3


def test_convert_does_not_modify_input_module(tmp_path):
    module = networks.create_classifier().train().double()
    trtship.convert(module, tmp_path / "b", size=32, normalization="imagenet")
    assert module.training and module.head.weight.dtype == torch.float64

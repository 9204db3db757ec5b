"""Head detection in graphs with Q/DQ nodes or non-square inputs, and importing FP16 scales."""

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_static

import trtship
from tests import networks
from tests.export.test_yolo_family import DFL_HEAD, DecodingYolov5, StubYolov8, export_with_metadata
from tests.synthetic_images import create_noise
from trtship.bundle import InputSpec
from trtship.export.heads.detection import detect_yolo_head
from trtship.export.sources.registry import load_model
from trtship.graphs.editing import parse_model
from trtship.runtime.imaging.preprocessing import create_input_tensor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")


class CalibrationReader:
    def __init__(self, input_name):
        batch = create_input_tensor(create_noise(0, 64, 64), InputSpec.for_yolo(64))
        self._feeds = iter([{input_name: batch}])

    def get_next(self):
        return next(self._feeds, None)


def quantize_all_nodes(module, directory, activation_type=QuantType.QUInt8):
    path = export_with_metadata(module, directory / "float.onnx")
    reader = CalibrationReader(onnx.load(path).graph.input[0].name)
    quantize_static(path, directory / "int8.onnx", reader, activation_type=activation_type)
    return directory / "int8.onnx"


def test_quantized_yolov5_head_is_detected(tmp_path):
    head = load_model(quantize_all_nodes(DecodingYolov5(), tmp_path)).head
    assert head.strides == networks.HEAD.strides
    for level, expected in zip(head.levels, networks.HEAD.levels, strict=True):
        np.testing.assert_allclose(level.anchors, expected.anchors, rtol=0.02)


def test_quantized_graph_with_other_decoding_is_not_detected(tmp_path):
    assert load_model(quantize_all_nodes(DecodingYolov5(center_scale=1.2), tmp_path)).head is None


def test_quantized_yolov8_converts_to_an_int8_detector(tmp_path):
    bundle = trtship.convert(quantize_all_nodes(StubYolov8(), tmp_path, QuantType.QInt8), tmp_path / "b")
    assert bundle.manifest.description.head == DFL_HEAD and "int8" in bundle.manifest.precisions


def test_head_is_detected_for_non_square_input(tmp_path):
    path = tmp_path / "m.onnx"
    torch.onnx.export(StubYolov8().eval(), (torch.zeros(1, 3, 32, 80),), path, input_names=["images"], dynamo=False)
    assert detect_yolo_head(parse_model(path.read_bytes()), InputSpec.for_yolo((32, 80)), 1).head == DFL_HEAD


def test_fp16_scales_are_imported(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        classifier (float[N, 3, 8, 8] x) => (float[N, 2] y)
        <int8 zero = {0}, int8[2, 3, 1, 1] levels = {100, 0, 0, 0, -50, 25}> {
            half = Cast<to = 10>(x)
            quantized = QuantizeLinear(half, scale, zero)
            activation = DequantizeLinear(quantized, scale, zero)
            weights = DequantizeLinear(levels, scale, zero)
            features = Conv(activation, weights)
            pooled = GlobalAveragePool(features)
            logits = Flatten(pooled)
            y = Cast<to = 1>(logits)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(1 / 64, np.float16), "scale"))
    onnx.save(model, tmp_path / "m.onnx")
    bundle = trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit")
    for precision in ("fp32", "int8"):
        result = trtship.load(bundle.path, precision=precision, device="cpu").predict(np.full((8, 8, 3), 255, np.uint8))
        assert result.confidence[0] == pytest.approx(1 / (1 + np.exp(-125 / 64)), abs=1e-3)

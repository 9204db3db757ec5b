"""ONNX files as model sources, with and without Q/DQ nodes."""

import json

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from torch.ao import quantization

import trtship
from tests import networks
from tests.export.modules import ConvThenFunction
from tests.synthetic_images import create_scene
from trtship.errors import ExportError, UnavailableError
from trtship.graphs.editing import get_constant, parse_model
from trtship.graphs.runner import GraphRunner
from trtship.graphs.simulation import create_simulation_runner
from trtship.runtime.backends import openvino
from trtship.runtime.cpu import has_saturating_int8
from trtship.runtime.imaging.preprocessing import create_input_tensor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")

BATCH = torch.from_numpy(np.stack([create_scene(seed, 32, 32) for seed in range(8)])).permute(0, 3, 1, 2) / 64 - 2


def export_static_onnx(module, path):
    """Export with the TorchScript exporter and a static batch size of 1, like most published ONNX files."""
    torch.onnx.export(module.eval(), (BATCH[:1],), path, opset_version=13, dynamo=False)
    return path


def test_static_batch_file_converts_to_dynamic_batch(tmp_path, images):
    module = ConvThenFunction(lambda x: x.view(1, 4, 4).sum(2), kernel_size=16, stride=16)
    bundle = trtship.convert(
        export_static_onnx(module, tmp_path / "m.onnx"), tmp_path / "b", normalization="imagenet", calibration=images
    )
    expected = torch.cat([module(image[None]) for image in BATCH]).detach()
    np.testing.assert_allclose(GraphRunner(bundle.read("model.onnx"))(BATCH.numpy())[0], expected, atol=1e-4)
    assert bundle.manifest.description.input_shape == (3, 32, 32) and "int8" in bundle.manifest.precisions


def test_convert_rejects_corrupt_file(tmp_path):
    (tmp_path / "m.onnx").write_text("version https://git-lfs")
    with pytest.raises(ExportError, match="cannot be read as ONNX"):
        trtship.convert(tmp_path / "m.onnx", tmp_path / "b")


class FakeQuantizedClassifier(nn.Module):
    """A two-layer CNN with PyTorch's FakeQuantize modules, as quantization-aware training produces."""

    def __init__(self, **activation_options):
        super().__init__()
        torch.manual_seed(0)
        self.convs = nn.ModuleList([nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)])
        self.input_quantizers = nn.ModuleList(quantization.FakeQuantize(**activation_options) for _ in self.convs)
        self.weight_quantizers = nn.ModuleList(quantization.default_per_channel_weight_fake_quant() for _ in self.convs)
        self.head = nn.Linear(8, len(networks.CLASSES))
        self(BATCH)
        self.apply(quantization.disable_observer)

    def forward(self, x):
        layers = zip(self.convs, self.input_quantizers, self.weight_quantizers, strict=True)
        for conv, quantize_input, quantize_weight in layers:
            x = torch.conv2d(quantize_input(x), quantize_weight(conv.weight), conv.bias).relu()
        return 20 * self.head(x.mean((2, 3)))


SYMMETRIC_OPTIONS = {"quant_min": -128, "quant_max": 127, "dtype": torch.qint8, "qscheme": torch.per_tensor_symmetric}


def read_dequantize_scales(content):
    nodes = [node for node in parse_model(content).graph if node.op_type == "DequantizeLinear"]
    return sorted((get_constant(node.inputs[1]).tolist() for node in nodes), key=str)


@pytest.mark.parametrize("symmetric", [True, False])
def test_prequantized_scales_are_preserved(tmp_path, images, caplog, monkeypatch, symmetric):
    module = FakeQuantizedClassifier(**SYMMETRIC_OPTIONS if symmetric else {"quant_min": 0, "quant_max": 255})
    quantizers = (*module.input_quantizers, *module.weight_quantizers)
    trained_scales = sorted((quantizer.scale.squeeze().tolist() for quantizer in quantizers), key=str)
    trtship.convert(
        export_static_onnx(module, tmp_path / "m.onnx"), tmp_path / "b", normalization="imagenet", target="sm86"
    )
    bundle = trtship.calibrate(tmp_path / "b", images)
    for filename in ("model.int8.openvino.onnx", "model.int8.onnxruntime.onnx"):
        assert read_dequantize_scales(bundle.read(filename)) == trained_scales
    fp16_scales = sorted((np.float16(scale).tolist() for scale in trained_scales), key=str)
    assert (read_dequantize_scales(bundle.read("model.int8.onnx")) == fp16_scales) == symmetric
    assert ("are widened" in caplog.text) != symmetric
    initializers = onnx.load(bundle.path / "model.int8.onnx").graph.initializer
    zero_points = [numpy_helper.to_array(tensor) for tensor in initializers if "zero" in tensor.name]
    assert len(zero_points) == 4 and not any(zero_point.any() for zero_point in zero_points)
    assert not read_dequantize_scales(bundle.read("model.onnx")) and len(bundle.manifest.engines) == 2
    assert bundle.manifest.default_precision == "int8"
    assert json.loads(bundle.read("calibration.json"))["forms"]["tensorrt"]["int8_share"] > 0.99

    batch = create_input_tensor(create_scene(50), bundle.manifest.description.preprocessing)
    expected = module(torch.from_numpy(batch)).softmax(1)[0].sort(descending=True).values.detach()
    for backend in ("onnxruntime", "auto" if has_saturating_int8() else "openvino"):
        with trtship.load(bundle.path, backend=backend, precision="int8", device="cpu") as model:
            np.testing.assert_allclose(model.predict(create_scene(50)).confidence, expected, atol=2e-3)

    monkeypatch.setattr(openvino, "has_saturating_int8", lambda: True)
    with pytest.raises(UnavailableError, match="no VNNI"):
        trtship.load(bundle.path, backend="openvino", precision="int8")
    with trtship.load(bundle.path, backend="openvino") as model:
        assert model.choice.precision == "fp32"


def test_relu_folded_into_quantizer_is_preserved_as_clipping(tmp_path, classifier_bundle):
    """ONNX Runtime's quantizer folds each ReLU into the Q/DQ range, and stores biases as int32."""
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    class OrtCalibrationReader:
        def __init__(self):
            self.images = iter(BATCH.numpy())

        def get_next(self):
            return next(({"images": image[None]} for image in self.images), None)

    fp32_path, quantized_path = classifier_bundle / "model.onnx", tmp_path / "m.onnx"
    quantize_static(
        fp32_path, quantized_path, OrtCalibrationReader(), per_channel=True, activation_type=QuantType.QUInt8
    )
    assert "Relu" not in {node.op_type for node in onnx.load(quantized_path).graph.node}
    bundle, expected = (
        trtship.convert(quantized_path, tmp_path / "b", normalization="imagenet"),
        GraphRunner(quantized_path.read_bytes())(BATCH.numpy())[0],
    )
    for name in ("model.onnx", "model.int8.onnx", "model.int8.onnxruntime.onnx", "model.int8.openvino.onnx"):
        runner = (create_simulation_runner if name == "model.int8.onnx" else GraphRunner)(bundle.read(name))
        np.testing.assert_allclose(runner(BATCH.numpy())[0], expected, atol=0.03 * abs(expected).max())
    quantize_static(
        fp32_path, quantized_path, OrtCalibrationReader(), QuantFormat.QOperator, activation_type=QuantType.QUInt8
    )
    with pytest.raises(ExportError, match="quantized with QLinear"):
        trtship.convert(quantized_path, tmp_path / "b", normalization="imagenet")

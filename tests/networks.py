"""Small PyTorch models and ONNX graphs with random weights."""

import sys
import types
from unittest import mock

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from tests.synthetic_images import create_scene
from trtship.bundle import AnchorHead, AnchorLevel
from trtship.models import yolov5 as blocks

CLASSES = ["fire", "smoke", "knife"]
HEAD = AnchorHead(
    tuple(AnchorLevel(stride, ((stride * 1.5, stride * 2.0), (stride * 3.0, stride * 2.5))) for stride in (8, 16, 32))
)


def fit_batch_norms(module, size):
    """Fit the batch norm statistics to synthetic images, so that random weights give realistic activation ranges."""
    batch = torch.from_numpy(np.stack([create_scene(seed, size, size) for seed in range(8)])).permute(0, 3, 1, 2) / 255
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            # A low gain and a positive bias keep the activations nearly linear, so rounding errors are not amplified.
            layer.momentum, layer.eps = 1.0, 0.02
            nn.init.constant_(layer.weight, 0.5)
            nn.init.constant_(layer.bias, 0.5)
    with torch.no_grad():
        module.train()(batch)
    return module.eval()


class TinyResidualClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1))
        self.shortcut = nn.Conv2d(16, 32, 1)
        self.last = nn.Sequential(nn.Conv2d(32, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(32, len(CLASSES))

    def forward(self, x):
        x = self.stem(x)
        return 20 * self.head(self.last(torch.relu(self.branch(x) + self.shortcut(x))))


def create_classifier(seed=0):
    torch.manual_seed(seed)
    return TinyResidualClassifier().eval()


def create_detector(width=4, size=96, names=CLASSES, objectness=-1.0):
    """Return a YOLOv5 with random weights.

    `width` is the stem's channel count, which is 16 in YOLOv5n. `objectness` is the bias of the objectness logit.
    """
    torch.manual_seed(0)
    conv, c3 = blocks.Conv, blocks.C3
    head = blocks.Detect(len(names), HEAD, [4 * width, 8 * width, 16 * width])
    layers = [(-1, conv(3, width, 6, 2))]
    for factor, depth in ((1, 1), (2, 2), (4, 3), (8, 1)):
        layers += [
            (-1, conv(factor * width, 2 * factor * width, 3, 2)),
            (-1, c3(2 * factor * width, 2 * factor * width, depth)),
        ]
    layers += [(-1, blocks.SPPF(16 * width, 16 * width))]
    for factor, skip_index in ((8, 6), (4, 4)):
        layers += [(-1, conv(2 * factor * width, factor * width)), (-1, nn.Upsample(scale_factor=2.0))]
        layers += [([-1, skip_index], blocks.Concat()), (-1, c3(2 * factor * width, factor * width, residual=False))]
    for factor, skip_index in ((4, 14), (8, 10)):
        layers += [(-1, conv(factor * width, factor * width, 3, 2)), ([-1, skip_index], blocks.Concat())]
        layers += [(-1, c3(2 * factor * width, 2 * factor * width, residual=False))]
    with torch.no_grad():
        for output_conv in head.m:
            # The boxes are small and only objectness depends strongly on the input, so rounding rarely affects NMS.
            channel_gains = torch.tensor([0.2] * 4 + [3] + [0.2] * len(names))
            output_conv.weight.view(2, 5 + len(names), -1).mul_(channel_gains[:, None])
            for anchor_index, bias in enumerate(output_conv.bias.view(2, -1)):
                class_biases = [3.0 * (class_id == anchor_index) for class_id in range(len(names))]
                bias[:] = torch.tensor([0, 0, -1, -1, objectness, *class_biases])
    return fit_batch_norms(blocks.Yolov5([*layers, ([17, 20, 23], head)], names), size)


def save_as_yolov5(checkpoint, path):
    """Save `checkpoint` with its modules pickled under the YOLOv5 repository's class names. Returns `path`."""
    modules = {name: types.ModuleType(name) for name in ("models", "models.common", "models.yolo")}
    stub_classes = {}
    for block, qualified_name in blocks.PICKLE_NAMES:
        module_name, _, class_name = qualified_name.rpartition(".")
        stub_classes[block] = type(class_name, (block,), {"__module__": module_name})
        setattr(modules[module_name], class_name, stub_classes[block])
    for entry in checkpoint.values():
        for module in entry.modules() if isinstance(entry, nn.Module) else ():
            module.__class__ = stub_classes.get(type(module), type(module))
    with mock.patch.dict(sys.modules, modules):
        torch.save(checkpoint, path)
    return path


class GraphBuilder:
    """Builds a small ONNX graph on an 8x8 input. Names are sequential, so a pass cannot depend on their meaning."""

    def __init__(self):
        self.nodes, self.constants, self.rng = [], [], np.random.default_rng(0)

    def add(self, operator, *inputs, **attributes):
        """Append a node and return its output's name. An input that is not a tensor name becomes an initializer."""
        input_names = []
        for item in inputs:
            if not isinstance(item, str):
                array = np.asarray(item)
                array = array.astype(np.float32) if array.dtype.kind == "f" else array
                self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
            input_names.append(item if isinstance(item, str) else self.constants[-1].name)
        index = len(self.nodes)
        self.nodes.append(helper.make_node(operator, input_names, [f"t{index}"], f"n{index}", **attributes))
        return f"t{index}"

    def add_conv(self, source, in_channels, out_channels, gain=1.0, **attributes):
        """Append a 3x3 convolution with random parameters that are scaled by `gain`, a scalar or one per channel."""
        weights = self.rng.normal(size=(out_channels, in_channels, 3, 3)) / np.sqrt(9 * in_channels)
        bias = self.rng.normal(size=out_channels) * 0.1 * gain
        return self.add("Conv", source, weights * np.reshape(gain, (-1, 1, 1, 1)), bias, pads=[1] * 4, **attributes)

    def add_silu(self, source):
        return self.add("Mul", source, self.add("Sigmoid", source))

    def serialize(self, *output_names):
        graph_input = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, 8, 8])
        graph_outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in output_names]
        graph = helper.make_graph(self.nodes, "test", [graph_input], graph_outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10).SerializeToString()


def create_graph_inputs(count=16, seed=0):
    """Return `count` random batches of one image for a `GraphBuilder` graph."""
    return list(np.random.default_rng(seed).random((count, 1, 3, 8, 8), np.float32))

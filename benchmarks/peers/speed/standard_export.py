"""ONNX exports for the peers, in the conventional form: a detector's graph includes its box decoding."""

import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from trtship.benchmarks.eager import needs_normalization
from trtship.benchmarks.tasks.detection import decode_head
from trtship.bundle import ModelSpec
from trtship.graphs.editing import serialize_model
from trtship.graphs.fp16 import convert_to_fp16


class _StandardExportModule(nn.Module):
    """Takes RGB from 0 to 1. Returns class probabilities, or boxes shaped (batch, boxes, 5 + classes).

    With `ultralytics_layout`, the boxes are shaped (batch, 4 + classes, boxes), with objectness multiplied in.
    """

    def __init__(self, module: nn.Module, spec: ModelSpec, *, ultralytics_layout: bool) -> None:
        super().__init__()
        self.module, self.head, self.ultralytics_layout = module, spec.head, ultralytics_layout
        input_spec = spec.preprocessing
        self.needs_normalization = needs_normalization(input_spec)
        self.mean, self.std = (
            nn.Buffer(torch.tensor(values)[:, None, None]) for values in (input_spec.mean, input_spec.std)
        )

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.module((images - self.mean) / self.std if self.needs_normalization else images)
        if self.head is None:
            probabilities: Tensor = outputs.softmax(1)
            return probabilities
        rows = decode_head([outputs] if isinstance(outputs, Tensor) else outputs, self.head)
        return torch.cat([rows[..., :4], rows[..., 5:] * rows[..., 4:5]], dim=2).mT if self.ultralytics_layout else rows


def export_standard_onnx(module: nn.Module, spec: ModelSpec, output_directory: Path) -> None:
    """Write plain.onnx and ultralytics.onnx at batch size 1, and a NAME.fp16.onnx of each."""
    example_input = torch.zeros(1, *spec.input_shape)
    for name in ("plain", "ultralytics"):
        wrapper = _StandardExportModule(module, spec, ultralytics_layout=name == "ultralytics").eval()
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(wrapper, (example_input,), input_names=["images"], dynamo=True, verbose=False)
        assert program is not None
        program.save(output_directory / f"{name}.onnx")
        (output_directory / f"{name}.fp16.onnx").write_bytes(
            serialize_model(convert_to_fp16(program.model, fp32_nodes=()))
        )

"""An ONNX graph with the interface of a PyTorch module."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from trtship.bundle import InputSpec, ModelSpec, Resize
from trtship.bundle.input_spec import ImageSize
from trtship.errors import ExportError, TrtshipError, summarize_exception
from trtship.export.heads.detection import DetectedHead, detect_yolo_head
from trtship.export.module_outputs import reshape_graph_outputs, run_module
from trtship.export.prequantized import remove_qdq_nodes
from trtship.export.samples import load_sample_inputs
from trtship.export.sources.onnx_input import prepare_image_input
from trtship.graphs.batching.repair import generate_repaired_graphs
from trtship.graphs.editing import parse_model, rename_value, serialize_model
from trtship.graphs.runner import GraphRunner
from trtship.runtime.parity import compute_output_error
from trtship.types import Float32Array

_TRIAL_BATCH_SIZES = (1, 2, 3, 4, 8, 16)
_MAX_REPAIR_ERROR = 1e-4  # both graphs run on the same kernels, so only the order of summation may differ


class OnnxModule(nn.Module):
    """An ONNX graph with the interface of a PyTorch module. `forward` runs it in floating point, without Q/DQ nodes.

    Attributes:
        path: The file that the graph came from.
        input_size: The graph's static input height and width, or None if they are dynamic.
    """

    def __init__(self, path: Path, model: ir.Model) -> None:
        super().__init__()
        self.path, self._model = path, model
        static_batch_size, self.input_size = prepare_image_input(model, path)
        self._group_size, self._is_group_size_known = static_batch_size or 1, static_batch_size is not None

    @cached_property
    def _runner(self) -> GraphRunner:
        return GraphRunner(serialize_model(remove_qdq_nodes(self._model.clone())))

    def detect_head(self, size: ImageSize) -> DetectedHead | None:
        """Run the graph on an input of `size`, a side or (height, width), to detect a YOLO head."""
        shape = self._model.graph.inputs[0].shape
        channels: Literal[1, 3] = 1 if shape and shape[1] == 1 else 3
        mean, std = (0.0,) * channels, (1.0,) * channels
        input_spec = InputSpec(Resize.LETTERBOX, size, size, mean=mean, std=std, channels=channels)
        try:
            self._resolve_group_size(np.zeros(input_spec.shape, np.float32))
            return detect_yolo_head(self._model, input_spec, self._group_size)
        except TrtshipError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            raise ExportError(
                f"{self.path} fails at input size {size}: {summarize_exception(error)}.", remedy="Check --size."
            ) from error

    def forward(self, batch: Tensor) -> tuple[Tensor, ...]:
        """Run each image separately, repeated to fill the graph's static batch size."""
        outputs_by_image = [list(map(self._select_first_image, self._run_group(image))) for image in batch.numpy()]
        outputs = list(zip(*outputs_by_image, strict=True))
        for shapes in ({tensor.shape for tensor in tensors} for tensors in outputs):
            if len(shapes) > 1 or 0 in min(shapes):
                raise ValueError(
                    f"an output has the shapes {sorted(shapes)}; expected one non-empty shape for all images, so "
                    "export the model without NMS or other filtering"
                )
        return tuple(torch.from_numpy(np.stack(tensors)) for tensors in outputs)

    def to_dynamic_batch_graph(self, spec: ModelSpec) -> ir.Model:
        """Return a copy of the graph, including its Q/DQ nodes, with the input shape and the outputs of `spec`.

        If no repair of a static batch size is verified, the last one is returned, for the parity check to report.
        """
        images = np.concatenate(load_sample_inputs(spec.preprocessing))
        group_outputs = self._run_group(images[0])
        group = np.stack([images[0]] * self._group_size)
        # A batch that is larger than the static size exposes a Slice or a constant that covers only that many images.
        batch = images[np.arange(max(3, len(group) + 1)) % len(images)]
        expected = run_module(self, batch, spec)
        batch_axes = [self._find_batch_axis(output.shape) for output in group_outputs]
        shapes = [output.shape for output in group_outputs]
        try:
            for model, is_vectorized in generate_repaired_graphs(self._model, group, batch_axes):
                reshape_graph_outputs(model, spec, [None if is_vectorized else shape for shape in shapes])
                graph = _set_graph_signature(model, spec)
                if _matches_outputs(graph, batch, expected, spec):
                    break
        except Exception as error:  # ONNX Runtime, onnx and onnx_ir have unrelated exception types
            raise ExportError(
                f"{self.path} runs only at batch size {len(group)}, and cannot be converted to a dynamic batch size: "
                f"{summarize_exception(error)}.",
                remedy="Export the file again with a dynamic batch axis.",
            ) from error
        return graph

    def _resolve_group_size(self, image: Float32Array) -> None:
        """Find the batch size that the nodes require, which may be static even if the input's batch axis is dynamic."""
        for group_size in () if self._is_group_size_known else _TRIAL_BATCH_SIZES:
            with suppress(Exception):  # the caller runs the graph again, and reports the error at batch size 1
                self._runner(np.stack([image] * group_size))
                self._group_size, self._is_group_size_known = group_size, True
                return

    def _run_group(self, image: Float32Array) -> list[Float32Array]:
        self._resolve_group_size(image)
        return self._runner(np.stack([image] * self._group_size))

    def _find_batch_axis(self, shape: tuple[int, ...]) -> int:
        """Return the axis of an output of `shape` that indexes the images. Axis 0 may have several rows per image."""
        if self._group_size == 1:
            return 0
        if self._group_size in shape:
            return shape.index(self._group_size)
        if not shape or shape[0] % self._group_size:
            raise ValueError(f"an output of shape {shape} has no axis for the static batch size {self._group_size}")
        return 0

    def _select_first_image(self, output: Float32Array) -> Float32Array:
        axis, output = self._find_batch_axis(output.shape), np.atleast_1d(output)
        rows = np.split(output, self._group_size, axis)[0]
        return rows.squeeze(axis) if rows.shape[axis] == 1 else rows


def _set_graph_signature(model: ir.Model, spec: ModelSpec) -> ir.Model:
    """Give `model` the input and outputs of `spec`, and infer all other shapes again."""
    for value in (value for node in model.graph.all_nodes() for value in node.outputs):
        value.shape = None
    model.graph.inputs[0].shape = ir.Shape(["batch", *spec.input_shape])
    for value, (name, output_shape) in zip(model.graph.outputs, spec.outputs.items(), strict=True):
        rename_value(model, value, name)
        value.shape = ir.Shape(["batch", *output_shape])
    return parse_model(serialize_model(model))


def _matches_outputs(model: ir.Model, batch: Float32Array, expected: list[Float32Array], spec: ModelSpec) -> bool:
    """Whether `model` returns `expected` for `batch`, and also for its first image alone."""
    try:
        runner = GraphRunner(serialize_model(remove_qdq_nodes(model.clone())))
        return all(
            compute_output_error([output[:size] for output in expected], runner(batch[:size]), spec)
            <= _MAX_REPAIR_ERROR
            for size in (len(batch), 1)
        )
    except Exception:  # ONNX Runtime's exceptions have no common base class
        return False

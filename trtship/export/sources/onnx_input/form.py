"""Inferring the layout, the channel count and the size of an ONNX graph's image input."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtship.bundle.input_spec import INPUT_NAME, ImageSize, to_height_width, to_image_size
from trtship.errors import ExportError
from trtship.graphs.editing import (
    serialize_model,
)
from trtship.graphs.runner import GraphRunner

NCHW = "nchw"
_LAYOUTS = (NCHW, "nhwc", "nhw", "chw", "hwc")
_CHANNEL_COUNTS: tuple[Literal[1, 3], ...] = (3, 1)
_PROBE_SIZES = (224, 256)  # for an input whose size is dynamic; 256 is a multiple of every YOLO stride
INPUT_REMEDY = "Export the model again with one input of shape (batch, 3, height, width)."


@dataclass(frozen=True)
class ImageInputForm:
    """How a graph takes its image. A dynamic dimension is None."""

    layout: str  # one letter per axis, such as "nhwc"
    batch_size: int | None
    channels: Literal[1, 3]
    height: int | None
    width: int | None
    dtype: ir.DataType

    @property
    def static_size(self) -> ImageSize | None:
        return to_image_size(self.height, self.width) if self.height and self.width else None


def infer_input_form(model: ir.Model, dtype: ir.DataType, size: ImageSize | None, description: str) -> ImageInputForm:
    forms = _list_possible_forms(model.graph.inputs[0].shape, dtype)
    if len(forms) > 1:
        forms = _select_runnable_forms(model, forms, size)
    if not forms:
        raise ExportError(
            f"{description}; expected an image with 1 or 3 channels, in NCHW or NHWC layout.",
            remedy=f"If its size is dynamic, pass a --size that the model accepts. {INPUT_REMEDY}",
        )
    if len(layouts := {form.layout.upper() for form in forms}) > 1:
        raise ExportError(
            f"{description}, and its layout is ambiguous: the graph runs as {' and as '.join(sorted(layouts))}.",
            remedy="Export the model again with a static channel dimension, and a height and a width above 3.",
        )
    return forms[0]  # a graph that broadcasts its input runs with both channel counts, and 3 is listed first


def _list_possible_forms(shape: ir.Shape | None, dtype: ir.DataType) -> list[ImageInputForm]:
    """Return the forms whose channel axis is static and valid in `shape`, or else those where it is dynamic."""
    dimensions = [item if isinstance(item, int) and item > 0 else None for item in shape or [None] * 4]
    static_forms: list[ImageInputForm] = []
    dynamic_forms: list[ImageInputForm] = []
    for layout in (layout for layout in _LAYOUTS if len(layout) == len(dimensions)):
        axes = dict(zip(layout, dimensions, strict=True))
        for channels in _CHANNEL_COUNTS if "c" in layout else _CHANNEL_COUNTS[1:]:
            form = ImageInputForm(layout, axes.get("n", 1), channels, axes["h"], axes["w"], dtype)
            if axes.get("c") == channels:
                static_forms.append(form)
            elif axes.get("c") is None and "n" in layout:
                dynamic_forms.append(form)
    return static_forms or dynamic_forms


def _select_runnable_forms(
    model: ir.Model, forms: list[ImageInputForm], size: ImageSize | None
) -> list[ImageInputForm]:
    from onnxruntime import RunOptions

    session, run_options = GraphRunner(serialize_model(model.clone())).session, RunOptions()
    run_options.log_severity_level = 4  # ONNX Runtime would log each expected failure

    def is_runnable(form: ImageInputForm, height: int, width: int) -> bool:
        axes = {"n": form.batch_size or 1, "c": form.channels, "h": form.height or height, "w": form.width or width}
        try:
            session.run(None, {INPUT_NAME: np.zeros([axes[axis] for axis in form.layout], np.float32)}, run_options)
        except Exception:  # ONNX Runtime's exceptions have no common base class
            return False
        return True

    sizes = [to_height_width(probe_size) for probe_size in ([size] if size else _PROBE_SIZES)]
    return [form for form in forms if any(is_runnable(form, *probe_size) for probe_size in sizes)]

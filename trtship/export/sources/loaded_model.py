"""The result of loading a model from a source."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir
from torch import nn

from trtship.bundle import GridHead, InputSpec, Task
from trtship.bundle.input_spec import ImageSize
from trtship.export.labels import ClassLabels

DEFAULT_YOLO_SIZE = 640
YOLO_ORIGIN = "the convention of YOLO models"


@dataclass(frozen=True)
class LoadedModel:
    """A module and its source's metadata. A field is None if the source does not specify it."""

    module: nn.Module  # float32, on the CPU and in eval mode; never the caller's instance, so it may be modified
    preprocessing: InputSpec | None = None
    labels: ClassLabels | None = None
    head: GridHead | None = None
    input_size: ImageSize | None = None  # for a source that specifies the size but not the rest of `preprocessing`
    task: Task | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)  # an ONNX file's `metadata_props`
    graph: ir.Model | None = None  # the graph that `module` runs, if the source is an .onnx or .pt2 file
    channels: Literal[1, 3] | None = None
    integer_dtype: str | None = None  # the NumPy name of the source's input type, if that is an integer type
    preprocessing_origin: str = "from the model's source"  # completes "resize: crop (...)" in the command's output
    size_origin: str | None = None  # None if it equals `preprocessing_origin`

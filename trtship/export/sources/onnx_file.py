"""An ONNX file as a model source. Its graph is reused, with renamed inputs and outputs and a dynamic batch axis."""

import ast
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from msgspec import structs
from onnx_ir.passes import common as passes

from trtship.bundle import InputSpec, Resize, Task
from trtship.bundle.input_spec import ImageSize, to_height_width
from trtship.errors import ExportError, OptionError, summarize_exception
from trtship.export.labels import ClassLabels
from trtship.export.options import Normalization, parse_image_size
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import DEFAULT_YOLO_SIZE, YOLO_ORIGIN, LoadedModel
from trtship.export.sources.onnx_input import ImageInputForm, adapt_image_input
from trtship.export.sources.onnx_module import OnnxModule
from trtship.export.sources.yolo_modules import create_classifier_input_spec, parse_yolo_names
from trtship.graphs.editing import (
    OPSET,
    cast_outputs_to_fp32,
    parse_model,
    strip_metadata,
)

log = logging.getLogger(__name__)

_MIN_IR_VERSION = 10
_MAX_NAMES_CHARACTERS = 1 << 22


def can_load(request: ModelLoadRequest) -> bool:
    return request.suffix == ".onnx"


def load_model(request: ModelLoadRequest) -> LoadedModel:
    path = request.validate_model_file()
    model, metadata = _read_onnx_file(path)
    return load_onnx_graph(path, model, metadata, request)


def load_onnx_graph(path: Path, model: ir.Model, metadata: Mapping[str, str], request: ModelLoadRequest) -> LoadedModel:
    """Wrap `model`, with the labels and the preprocessing that YOLO exporters record in `metadata`.

    The box decoding after a YOLO head is removed, unless `request.keep_decoding` is set.
    """
    recorded_size = _parse_imgsz(metadata)
    form = adapt_image_input(model, path, request.size or recorded_size)
    size = _resolve_size(form, request.size, recorded_size, path)
    size_origin = "from the file's input shape" if form.height or form.width else "from the file's imgsz metadata"
    module, labels = OnnxModule(path, model), _parse_labels(metadata)
    loaded = LoadedModel(
        module,
        _infer_yolo_input_spec(model, metadata),
        labels,
        input_size=size,
        task=Task.DETECT if labels and _is_decoded_detector(model, metadata) and not request.keep_decoding else None,
        metadata=metadata,
        graph=model,
        channels=form.channels,
        integer_dtype=form.dtype.numpy().name if form.dtype.is_integer() else None,
        preprocessing_origin=YOLO_ORIGIN,
        size_origin=size_origin if size else "default",
    )
    if request.keep_decoding or not (detected := module.detect_head(size or DEFAULT_YOLO_SIZE)):
        return loaded
    log.info("%s has a YOLO head with %d classes. The runtime will decode its boxes.", path, detected.class_count)
    if not labels or len(labels.names) != detected.class_count:
        labels = ClassLabels.from_class_count(detected.class_count)
    module, input_spec = OnnxModule(path, detected.model), InputSpec.for_yolo(size or DEFAULT_YOLO_SIZE)
    return replace(
        loaded, module=module, preprocessing=input_spec, labels=labels, head=detected.head, graph=detected.model
    )


def _resolve_size(
    form: ImageInputForm, requested_size: ImageSize | None, recorded_size: ImageSize | None, path: Path
) -> ImageSize | None:
    """Return the input size, or None if nothing specifies it. Raises ExportError if it contradicts the graph's."""
    size = requested_size or form.static_size or recorded_size
    static_sides = form.height, form.width
    if size is None and not any(static_sides):
        return None
    if size and all(static in (None, side) for static, side in zip(static_sides, to_height_width(size), strict=True)):
        return size
    expected = f"{form.height or 'H'}x{form.width or 'W'}"
    actual = "{}x{}".format(*to_height_width(requested_size)) if requested_size else "none"
    raise ExportError(
        f"size must be {expected} (height x width), which is fixed in the input shape of {path}, got {actual}.",
        remedy="Omit --size, or export the model again at that size."
        if form.static_size
        else f"Pass --size {expected}.",
    )


def _infer_yolo_input_spec(model: ir.Model, metadata: Mapping[str, str]) -> InputSpec | None:
    """Return the preprocessing of a file that YOLOv5 or Ultralytics exported, at its default size, or else None."""
    if "stride" not in metadata:
        return None
    task, output_rank = metadata.get("task"), len(model.graph.outputs[0].shape or ())
    if task == "classify":
        return create_classifier_input_spec(Normalization.UNIT)
    if task is None and output_rank == 2 and "names" in metadata:  # YOLOv5 records no task
        return create_classifier_input_spec(Normalization.IMAGENET)
    input_spec = InputSpec.for_yolo(DEFAULT_YOLO_SIZE)
    if re.search(r"rt-?detr", metadata.get("description", ""), re.IGNORECASE):  # trained on stretched images
        return structs.replace(input_spec, resize=Resize.SQUASH)
    return input_spec if output_rank > 2 else None


def _is_decoded_detector(model: ir.Model, metadata: Mapping[str, str]) -> bool:
    return metadata.get("task") == "detect" and [len(value.shape or ()) for value in model.graph.outputs] == [3]


def _parse_imgsz(metadata: Mapping[str, str]) -> ImageSize | None:
    """Parse the `imgsz` entry, such as "640" or "[384, 640]". Return None if it is missing or invalid."""
    try:
        return parse_image_size("x".join(re.findall(r"\d+", metadata.get("imgsz", ""))))
    except OptionError:
        return None


def _parse_labels(metadata: Mapping[str, str]) -> ClassLabels | None:
    """Parse the `names` entry, which is the repr of a Python list or dict. Return None if it is missing or invalid."""
    try:
        names = ast.literal_eval(metadata["names"][:_MAX_NAMES_CHARACTERS])
        return parse_yolo_names(names) if isinstance(names, list | dict) and names else None
    except (KeyError, ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None


def _read_onnx_file(path: Path) -> tuple[ir.Model, dict[str, str]]:
    """Return the graph, upgraded to at least `OPSET`, and the file's `metadata_props`."""
    try:
        proto = onnx.load(path)
        _load_external_tensors(proto, path.parent)
        _clear_invalid_dimensions(proto.graph)
        if next(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")) < OPSET:
            proto = onnx.version_converter.convert_version(proto, OPSET)
        # The onnx package writes its newest IR version, which an older ONNX Runtime on the target machine may reject.
        proto.ir_version = max(_MIN_IR_VERSION, onnx.helper.find_min_ir_version_for(proto.opset_import, True))
        model = parse_model(proto.SerializeToString())
    except Exception as error:  # protobuf and onnx have unrelated exception types
        raise ExportError(
            f"{path} cannot be read as ONNX: {summarize_exception(error)}.", remedy="Export it again."
        ) from error
    passes.IdentityEliminationPass()(model)
    passes.TopologicalSortPass()(model)
    metadata = dict(model.metadata_props)
    return cast_outputs_to_fp32(strip_metadata(model)), metadata


def _load_external_tensors(message: Any, directory: Path) -> None:
    """Load the external data that `onnx.load` skips, as in a function's subgraph. It must be inside `directory`."""
    if isinstance(message, onnx.TensorProto):
        if onnx.external_data_helper.uses_external_data(message):
            onnx.external_data_helper.load_external_data_for_tensor(message, str(directory))
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                _load_external_tensors(child, directory)


def _clear_invalid_dimensions(graph: onnx.GraphProto) -> None:
    """Mark dimensions of -1 or 0 as dynamic, which is what exporters such as Paddle2ONNX mean by them."""
    initializer_names = {tensor.name for tensor in graph.initializer}
    for value in (*graph.input, *graph.output, *graph.value_info):
        # An initializer may really be empty. Shape inference restores the dimensions of other empty tensors.
        for dimension in () if value.name in initializer_names else value.type.tensor_type.shape.dim:
            if dimension.HasField("dim_value") and dimension.dim_value <= 0:
                dimension.Clear()

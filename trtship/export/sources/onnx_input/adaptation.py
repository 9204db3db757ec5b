"""Rewriting an ONNX graph to take float32 NCHW images."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from trtship.bundle.input_spec import INPUT_NAME, ImageSize
from trtship.errors import ExportError
from trtship.export.sources.onnx_input.form import INPUT_REMEDY, NCHW, ImageInputForm, infer_input_form
from trtship.export.sources.onnx_input.integers import convert_integer_uses
from trtship.graphs.editing import (
    FLOAT32,
    add_constant,
    insert_before,
    rename_value,
)
from trtship.graphs.fp32 import convert_to_fp32, find_other_float_dtypes


def prepare_image_input(model: ir.Model, path: Path) -> tuple[int | None, ImageSize | None]:
    """Call `adapt_image_input`. Return the graph's batch size and image size, each None if it is dynamic."""
    form = adapt_image_input(model, path)
    return form.batch_size, form.static_size


def adapt_image_input(model: ir.Model, path: Path, size: ImageSize | None = None) -> ImageInputForm:
    """Give `model` one float32 NCHW input called `INPUT_NAME`, in place. Return the form of its original input.

    A graph in float16, bfloat16 or float64 is converted to float32. An integer input keeps its scale. If the input's
    shape leaves the layout open, the graph is run with each possible layout, at `size` if its size is dynamic.

    Raises:
        ExportError: The graph does not have exactly one input, or its layout is unsupported or ambiguous.
    """
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    dtype = inputs[0].dtype if len(inputs) == 1 else None
    if dtype is None or not (dtype.is_floating_point() or dtype.is_integer()):
        actual_inputs = ", ".join(f"{value.name} ({value.dtype}, {value.shape})" for value in inputs) or "none"
        raise ExportError(f"{path} must have one numeric image input, got {actual_inputs}.", remedy=INPUT_REMEDY)
    model.graph.inputs[:] = (image,) = inputs
    description = f'Input "{image.name}" of {path} has shape {image.shape}'
    rename_value(model, image, INPUT_NAME)
    if float_dtypes := find_other_float_dtypes(model):
        convert_to_fp32(model, float_dtypes)
    if dtype.is_integer():
        convert_integer_uses(image, dtype, path)
    form = infer_input_form(model, dtype, size, description)
    has_same_shape = image.shape is not None and form.layout == NCHW and image.shape[1] == form.channels
    if float_dtypes or dtype != FLOAT32 or not has_same_shape:
        _replace_with_nchw_input(model, form)
    return form


def _replace_with_nchw_input(model: ir.Model, form: ImageInputForm) -> None:
    """Insert the Squeeze and Transpose nodes that convert NCHW to `form.layout`, and infer all shapes again."""
    graph, original = model.graph, model.graph.inputs[0]
    original.name = f"{INPUT_NAME}.{form.layout}"
    shape = ir.Shape([form.batch_size or "batch", form.channels, form.height or "height", form.width or "width"])
    value = image = ir.val(INPUT_NAME, FLOAT32, shape)
    first_node = graph[0]
    if missing_axes := [index for index, axis in enumerate(NCHW) if axis not in form.layout]:
        axes = add_constant(graph, f"{INPUT_NAME}.axes", np.array(missing_axes, np.int64))
        value = insert_before(first_node, "Squeeze", [value, axes], f"{INPUT_NAME}.squeezed", FLOAT32)
    source_layout = [axis for axis in NCHW if axis in form.layout]
    permutation = [source_layout.index(axis) for axis in form.layout]
    passes.IdentityEliminationPass()(model)
    if permutation != sorted(permutation):
        inverse = tuple(np.argsort(permutation).tolist())
        for node, _ in list(original.uses()):
            if node.op_type == "Transpose" and tuple(node.attributes.get_ints("perm", ())) == inverse:
                ir.convenience.replace_all_uses_with(node.outputs[0], value)
        value = insert_before(graph[0], "Transpose", [value], f"{INPUT_NAME}.transposed", FLOAT32, perm=permutation)
    ir.convenience.replace_all_uses_with(original, value)
    graph.inputs[0] = image
    passes.TopologicalSortPass()(model)
    passes.RemoveUnusedNodesPass()(model)
    for node in graph.all_nodes():
        for output in node.outputs:
            output.shape = output.shape if output.is_graph_output() else None
    passes.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)

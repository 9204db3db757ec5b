"""The engine I/O pass: float16 inputs and outputs in TensorRT's native layout, so that no reformat is needed.

Convolutions read and write channels-last tensors whose channel count is a multiple of 8. With float32 row-major
inputs and outputs, a quarter of YOLOv5n's memory traffic converts to and from that layout.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from trtship.bundle import Binding, EngineBindings, GridHead, ModelSpec, TensorFormat
from trtship.bundle.bindings import HWC8_ALIGNMENT
from trtship.graphs.editing import FLOAT16, get_constant, get_producer, get_sole_consumer, is_dense_conv, set_constant


def convert_engine_io(model: ir.Model, spec: ModelSpec) -> EngineBindings:
    """Rewrite the float32 I/O of an FP16 or INT8 `model` in place, and return its new bindings.

    An input or output that the graph computes in float32 keeps its float32 binding.
    """
    float32_bindings, graph = EngineBindings.from_model_spec(spec), model.graph
    input_binding, block_size = _convert_input(graph, float32_bindings.input)
    output_bindings = dict(float32_bindings.outputs)
    if isinstance(spec.head, GridHead):
        output_bindings |= _convert_grid_outputs(graph, spec, spec.head.channels_last)
    return EngineBindings(input_binding, output_bindings, block_size)


def _create_hwc8_binding(name: str, channels: int, grid_shape: tuple[int, ...]) -> Binding:
    padding = -channels % HWC8_ALIGNMENT
    return Binding(name, "float16", (channels + padding, *grid_shape), TensorFormat.HWC8, padding)


def _convert_input(graph: ir.Graph, float32_binding: Binding) -> tuple[Binding, int]:
    """Return the input's new binding and its space-to-depth block size."""
    (value,), (_, height, width) = graph.inputs, float32_binding.shape
    cast = get_sole_consumer(value, "Cast")
    if cast is None or cast.outputs[0].dtype != FLOAT16:
        return float32_binding, 1
    value.dtype = FLOAT16
    cast.outputs[0].replace_all_uses_with(value)
    graph.remove(cast, safe=True)
    stem = get_sole_consumer(value, "Conv")
    if stem is None or not is_dense_conv(stem):  # includes a quantized stem, whose INT8 kernels use other layouts
        return Binding(float32_binding.name, "float16", float32_binding.shape), 1
    weights, block_size = _fold_stride(stem, (height, width))
    binding = _create_hwc8_binding(float32_binding.name, weights.shape[1], (height // block_size, width // block_size))
    set_constant(stem, 1, np.pad(weights, [(0, 0), (0, binding.padding_channels), (0, 0), (0, 0)]))
    value.shape = ir.Shape([value.shape[0] if value.shape else "batch", *binding.shape])
    return binding, block_size


def _fold_stride(conv: ir.Node, input_shape: tuple[int, int]) -> tuple[NDArray[Any], int]:
    """Turn a strided `conv` into one of stride 1 over a space-to-depth input. Return its weights and the block size.

    3 channels padded to 8 take 16 bytes per pixel. With a block size of 2, 12 channels padded to 16 take 8 bytes.
    """
    weights = get_constant(conv.inputs[1])
    assert weights is not None
    strides, pads = conv.attributes.get_ints("strides", (1, 1)), conv.attributes.get_ints("pads", (0, 0, 0, 0))
    block = strides[0]
    if block != strides[1] or any(size % block for size in input_shape):
        return weights, 1
    kernel_padding, cell_pads = [], []
    for size, kernel, pad_begin, pad_end in zip(input_shape, weights.shape[2:], pads[:2], pads[2:], strict=True):
        leading_taps = -pad_begin % block  # zero taps that align the kernel with the cells
        kernel_padding.append((leading_taps, -(leading_taps + kernel) % block))
        cells_before, kernel_cells = (pad_begin + leading_taps) // block, -(-(leading_taps + kernel) // block)
        output_size = (size + pad_begin + pad_end - kernel) // block + 1
        cell_pads.append((cells_before, output_size - 1 + kernel_cells - size // block - cells_before))
    begin_pads, end_pads = zip(*cell_pads, strict=True)
    if min(end_pads) < 0:  # the convolution ignores the input's last cells
        return weights, 1
    aligned = np.pad(weights, [(0, 0), (0, 0), *kernel_padding])
    filter_count, channels, height, width = aligned.shape
    cells = aligned.reshape(filter_count, channels, height // block, block, width // block, block)
    cells = cells.transpose(0, 3, 5, 1, 2, 4)
    conv.attributes["strides"] = ir.AttrInt64s("strides", (1, 1))
    conv.attributes["pads"] = ir.AttrInt64s("pads", [*begin_pads, *end_pads])
    conv.attributes["kernel_shape"] = ir.AttrInt64s("kernel_shape", cells.shape[4:])
    return cells.reshape(filter_count, -1, *cells.shape[4:]), block


def _convert_grid_outputs(graph: ir.Graph, spec: ModelSpec, channels_last: bool) -> dict[str, tuple[Binding, ...]]:
    """Replace each output with the float16 tensors behind it, where possible. Return the replaced outputs' bindings."""
    bindings, new_outputs = {}, list[ir.Value]()
    for (name, shape), output in zip(spec.outputs.items(), list(graph.outputs), strict=True):
        if channels_last:
            grid_shape, sources = shape[:2], _find_transposed_source(output, shape[2])
        else:
            grid_shape, sources = shape[1:], _find_concatenated_sources(output, shape[0], len(spec.labels))
        is_fp16 = bool(sources) and all(source.dtype == FLOAT16 for source, _ in sources)
        if not is_fp16 or not all(_pad_output_channels(source, channels) for source, channels in sources):
            new_outputs.append(output)
            continue
        tensor_names = [name] if len(sources) == 1 else [f"{name}.boxes", f"{name}.classes"]
        bindings[name] = tuple(
            _create_hwc8_binding(tensor_name, channels, grid_shape)
            for tensor_name, (_, channels) in zip(tensor_names, sources, strict=True)
        )
        output.name = f"{name}.documented"
        for (source, _), binding in zip(sources, bindings[name], strict=True):
            source.name, source.shape = binding.name, ir.Shape(["batch", *binding.shape])
            new_outputs.append(source)
    graph.outputs.clear()
    graph.outputs.extend(new_outputs)
    return bindings


def _skip_upcast(value: ir.Value | None) -> ir.Value:
    assert value is not None
    cast = get_producer(value, "Cast")
    return cast.inputs[0] if cast and cast.inputs[0] and cast.inputs[0].dtype == FLOAT16 else value


def _find_transposed_source(output: ir.Value, channels: int) -> list[tuple[ir.Value, int]]:
    """Return the NCHW tensor that the NHWC `output` is a transpose of, with its channel count, or [] if none."""
    transpose = get_producer(_skip_upcast(output), "Transpose")
    if transpose and tuple(transpose.attributes.get_ints("perm", ())) == (0, 2, 3, 1):
        return [(_skip_upcast(transpose.inputs[0]), channels)]
    return []


def _find_concatenated_sources(output: ir.Value, channels: int, class_count: int) -> list[tuple[ir.Value, int]]:
    """Return the box and class tensors that `output` concatenates, or else `output` itself, with channel counts."""
    value = _skip_upcast(output)
    concat, channel_counts = get_producer(value, "Concat"), [channels - class_count, class_count]
    branches = [_skip_upcast(branch) for branch in concat.inputs] if concat else []
    if [branch.shape and branch.shape[1] for branch in branches] == channel_counts:
        return list(zip(branches, channel_counts, strict=True))
    return [(value, channels)]


def _pad_output_channels(value: ir.Value, channels: int) -> bool:
    """Add zero filters to the Conv that produces `value`, up to a multiple of 8 channels. Return False on failure."""
    padding, conv = -channels % HWC8_ALIGNMENT, get_producer(value, "Conv")
    if not padding:
        return True
    if conv is None or conv.attributes.get_int("group", 1) != 1 or len(value.uses()) != 1:
        return False
    parameters = [(conv, index) for index in range(2, len(conv.inputs))]  # the bias
    dequantize = get_producer(conv.inputs[1], "DequantizeLinear")
    parameters += [(dequantize, index) for index in range(len(dequantize.inputs))] if dequantize else [(conv, 1)]
    arrays = [array for node, index in parameters if (array := get_constant(node.inputs[index])) is not None]
    if len(arrays) < len(parameters) or (dequantize and len(dequantize.outputs[0].uses()) != 1):
        return False
    for (node, index), array in zip(parameters, arrays, strict=True):
        if array.ndim:  # a per-tensor scale is a scalar
            is_scale = node is dequantize and index == 1
            widths = [(0, padding), *[(0, 0)] * (array.ndim - 1)]
            set_constant(node, index, np.pad(array, widths, constant_values=int(is_scale)))
    if dequantize:
        dequantize.outputs[0].shape = None
    return True

"""A small ONNX classifier with a configurable input, for the tests of input forms and of preprocessing."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.networks import GraphBuilder
from trtship.export.export_source import open_source
from trtship.export.options import ExportOptions


def write_classifier(path, shape=(1, 3, 8, 8), dtype="float32", *, stem=None, channels=3, metadata=None, gain=1.0):
    """Write the graph to `path`. `stem(builder, name)` appends the nodes before the convolution and returns a name.

    The logits depend on the position of each pixel in the top left 4x4 corner, so a wrong layout changes them.
    """
    builder = GraphBuilder()
    features = builder.add_conv(stem(builder, "input") if stem else "input", channels, 4, gain)
    corner = builder.add("Slice", features, [0, 0], [4, 4], [2, 3])
    output = builder.add("Gemm", builder.add("Flatten", corner), builder.rng.normal(size=(64, 4)) / 4)
    return write_graph(path, builder, output, shape, dtype, metadata)


def write_graph(path, builder, output, shape, dtype="float32", metadata=None):
    input_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model = onnx.load_from_string(builder.serialize(output))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("input", input_type, shape))
    if np.dtype(dtype).kind == "f" and builder.nodes[0].op_type != "Cast":  # the whole graph computes in `dtype`
        model.graph.output[0].type.tensor_type.elem_type = input_type
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(dtype), tensor.name))
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def infer_input_spec(model, directory, **options):
    """Return the input spec that `convert` would record, without exporting."""
    return open_source(model, directory / "b", ExportOptions(**options)).manifest.description.preprocessing

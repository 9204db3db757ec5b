"""Detecting a YOLO head in an ONNX graph, and removing the box decoding that follows it.

The decoding subgraph differs between exporters and their versions, so it is not pattern-matched. Each head family
proposes candidates from the shapes of the final convolutions. A candidate is accepted only if the runtime's decoder
reproduces the graph's output.
"""

from dataclasses import dataclass

import onnx_ir as ir

from trtship.bundle import GridHead, InputSpec
from trtship.export.heads.candidate import FeatureMapsByStride, HeadCandidate, verify_candidate
from trtship.export.heads.registry import HEAD_FAMILIES
from trtship.export.prequantized import bypass_activation_qdq, remove_qdq_nodes
from trtship.export.samples import load_sample_inputs
from trtship.graphs.editing import FLOAT32, get_name, parse_model, serialize_model
from trtship.graphs.runner import GraphRunner
from trtship.types import Float32Array


@dataclass(frozen=True)
class DetectedHead:
    model: ir.Model  # a copy of the graph that ends at the raw head
    head: GridHead
    class_count: int


def detect_yolo_head(model: ir.Model, input_spec: InputSpec, batch_size: int) -> DetectedHead | None:
    """Return the head whose decoded boxes are the first output of `model`, or None if no head family matches."""
    float_model = model.clone()
    output = float_model.graph.outputs[0]
    output_name, (final_convs, decoding_nodes) = get_name(output), _find_final_convs(output)
    if len(final_convs) < 2 or (output.shape and len(output.shape) != 3):
        return None
    tensor_names = [get_name(node.outputs[0]) for node in float_model.graph if node in final_convs]
    # The Q/DQ pairs after the final convolutions are removed with the decoding, so their clipping is not verified.
    bypass_activation_qdq(float_model, decoding_nodes)
    is_quantized = any(node.op_type == "DequantizeLinear" for node in decoding_nodes)
    runner = GraphRunner.with_named_outputs(remove_qdq_nodes(float_model), [output_name, *tensor_names])
    batch = load_sample_inputs(input_spec)[0].repeat(batch_size, axis=0)
    decoded, *feature_maps = (tensor[0] for tensor in runner(batch))
    maps_by_stride = _group_by_stride(dict(zip(tensor_names, feature_maps, strict=True)), input_spec)
    if decoded.ndim != 2 or maps_by_stride is None:
        return None
    for propose_heads in HEAD_FAMILIES:
        for candidate in propose_heads(maps_by_stride, decoded):
            if verify_candidate(candidate, input_spec, is_quantized):
                return DetectedHead(_remove_decoding(model.clone(), candidate), candidate.head, candidate.class_count)
    return None


def _find_final_convs(output: ir.Value) -> tuple[set[ir.Node], set[ir.Node]]:
    """Return the last Conv with a bias on each path to `output`, and the decoding nodes between those and `output`.

    YOLOv8's DFL decoding contains a Conv without a bias.
    """
    convs, visited, stack = set(), set(), [output.producer()]
    while stack:
        node = stack.pop()
        if node is None or node in visited or node.op_type == "Shape":
            continue
        visited.add(node)
        if node.op_type == "Conv" and len(node.inputs) == 3 and node.inputs[2] is not None:
            convs.add(node)
        else:
            stack += node.predecessors()
    return convs, visited - convs


def _group_by_stride(feature_maps: dict[str, Float32Array], input_spec: InputSpec) -> FeatureMapsByStride | None:
    """Return None unless every feature map is (channels, height / stride, width / stride) for an integer stride."""
    maps_by_stride: FeatureMapsByStride = {}
    for name, feature_map in feature_maps.items():
        if feature_map.ndim != 3:
            return None
        _, height, width = feature_map.shape
        stride = input_spec.height // height
        if (height * stride, width * stride) != (input_spec.height, input_spec.width):
            return None
        maps_by_stride.setdefault(stride, {})[name] = feature_map
    return {stride: maps_by_stride[stride] for stride in sorted(maps_by_stride)}


def _remove_decoding(model: ir.Model, candidate: HeadCandidate) -> ir.Model:
    """Replace the outputs of `model` with one raw output per level, in the layout of `candidate.head`."""
    values, outputs = ir.convenience.create_value_mapping(model.graph), []
    for index, names in enumerate(candidate.tensor_names):
        output, inputs = ir.val(f"raw_head.{index}", FLOAT32), [values[name] for name in names]
        if candidate.head.channels_last:
            model.graph.append(ir.node("Transpose", inputs, {"perm": [0, 2, 3, 1]}, outputs=[output]))
        else:
            model.graph.append(ir.node("Concat", inputs, {"axis": 1}, outputs=[output]))
        outputs.append(output)
    model.graph.outputs[:] = outputs
    return parse_model(serialize_model(model))

"""Layer-by-layer comparison of two variants of a graph, to find where their outputs start to diverge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtship.graphs.editing import FLOAT16, FLOAT32, get_layer_name, get_name, parse_model, serialize_model
from trtship.graphs.simulation import create_simulation_runner
from trtship.runtime.parity import compute_relative_error
from trtship.types import Float32Array

GraphExecutor = Callable[[bytes, Float32Array], Sequence[Float32Array]]

MAX_REPORTED_MISMATCHES = 3
# A layer is reported if its error increase exceeds the minimum and reaches this fraction of the largest increase.
_MIN_ERROR_INCREASE = 1e-4
_MIN_INCREASE_FRACTION = 1 / 3
_MAX_EQUALIZATION_GAIN = 8  # the largest factor by which channel equalization scales a channel
_FUSED_OPS = ("Relu", "QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class LayerMismatch:
    """A layer whose output differs from the reference.

    Attributes:
        layer: The PyTorch module's name, or the ONNX node's name if that is unknown.
        operator: The ONNX operator type, or the PyTorch module's class name.
        error: The RMS error of the layer's output relative to the reference's RMS. None if it is NaN or infinite.
    """

    layer: str
    operator: str
    error: float | None

    def __str__(self) -> str:
        return f"{self.layer} ({self.operator}, {'not finite' if self.error is None else f'{self.error:.1%}'})"


def find_layer_mismatches(
    fp32_graph: bytes, graph: bytes, batch: Float32Array, executor: GraphExecutor | None = None
) -> list[LayerMismatch]:
    """Return the first layers of `graph` whose output error is much larger than their input error.

    Without an `executor`, the simulation of `graph` is compared with `fp32_graph`, from which it was derived. With
    one, the executor's outputs for `graph` are compared with the simulation of `graph`.
    """
    fp32_model, model = parse_model(fp32_graph), parse_model(graph)
    node_names = {node.name for node in model.graph}
    nodes = [node for node in fp32_model.graph if node.name in node_names and _is_float_computation(node)]
    compared_names = [get_name(node) for node in nodes]
    marked_graph = _mark_node_outputs(model, compared_names, after_qdq=executor is not None)
    expected_tensors = _run_simulation(
        marked_graph if executor else _mark_node_outputs(fp32_model, compared_names), batch
    )
    actual_tensors = (executor or _run_simulation)(marked_graph, batch)
    errors = {
        node: _compute_gain_invariant_error(expected, actual)
        for node, expected, actual in zip(nodes, expected_tensors, actual_tensors, strict=True)
    }
    increases = _compute_error_increases(fp32_model.graph, errors)
    threshold = _MIN_INCREASE_FRACTION * max(increases.values(), default=0)
    mismatched_nodes = [node for node in nodes if _MIN_ERROR_INCREASE < increases[node] >= threshold]
    return [
        LayerMismatch(get_layer_name(node), node.op_type, get_finite_or_none(errors[node]))
        for node in mismatched_nodes[:MAX_REPORTED_MISMATCHES]
    ]


def format_layer_mismatches(mismatches: Sequence[LayerMismatch]) -> str:
    """Return a sentence with a leading space, to append to an error message, or "" if `mismatches` is empty."""
    return f" The outputs first diverge at {', then '.join(map(str, mismatches))}." if mismatches else ""


def get_finite_or_none(error: float) -> float | None:
    return error if np.isfinite(error) else None


def _run_simulation(content: bytes, batch: Float32Array) -> Sequence[Float32Array]:
    return create_simulation_runner(content)(batch)


def _is_float_computation(node: ir.Node) -> bool:
    return node.outputs[0].dtype in (FLOAT32, FLOAT16) and node.op_type not in ("Cast", "Constant", "DequantizeLinear")


def _mark_node_outputs(original: ir.Model, node_names: Sequence[str], *, after_qdq: bool = False) -> bytes:
    """Serialize a copy of `original` whose outputs are those of the nodes in `node_names`, cast to float32.

    `after_qdq` marks the output of the Q/DQ pair that follows a node instead, because a backend fuses a layer with its
    QuantizeLinear only if the tensor between them has no other consumer.
    """
    model = original.clone()
    model.graph.outputs.clear()
    nodes = {node.name: node for node in model.graph}
    for name in node_names:
        value, output = nodes[name].outputs[0], ir.val(f"{name}.marked", FLOAT32)
        cast_input = _skip_qdq_pair(value) if after_qdq else value
        model.graph.append(ir.node("Cast", [cast_input], {"to": FLOAT32}, outputs=[output]))
        model.graph.outputs.append(output)
    return serialize_model(model)


def _skip_qdq_pair(value: ir.Value) -> ir.Value:
    """Return the output of the Q/DQ pair that consumes `value`, possibly through a Relu, or else `value` itself."""
    current = value
    while len(consumers := current.consumers()) == 1 and consumers[0].op_type in _FUSED_OPS:
        current = consumers[0].outputs[0]
        if consumers[0].op_type == "DequantizeLinear":
            return current
    return value


def _compute_gain_invariant_error(expected: Float32Array, actual: Float32Array) -> float:
    """Return the relative error after dividing out any per-channel gain that channel equalization could have applied.

    The channel axis is unknown, so axis 1 and the last axis are both tried.
    """
    error = compute_relative_error(expected, actual)
    for channel_axis in {1, actual.ndim - 1} if actual.ndim > 1 and np.isfinite(error) else ():
        reduced_axes = tuple(axis for axis in range(actual.ndim) if axis != channel_axis)
        squared_norm = np.maximum((expected**2).sum(reduced_axes, keepdims=True), 1e-20)
        gain = (actual * expected).sum(reduced_axes, keepdims=True) / squared_norm
        error = min(error, compute_relative_error(expected, actual / gain.clip(1, _MAX_EQUALIZATION_GAIN)))
    return error


def _compute_error_increases(graph: ir.Graph, errors: Mapping[ir.Node, float]) -> dict[ir.Node, float]:
    """Return how much each node's error exceeds the maximum error of its ancestors."""
    max_errors: dict[ir.Node, float] = {}
    increases = {}
    for node in graph:
        input_error = max((max_errors[predecessor] for predecessor in node.predecessors()), default=0.0)
        max_errors[node] = max(input_error, errors.get(node, 0))
        increases[node] = max_errors[node] - input_error if np.isfinite(input_error) else 0
    return increases

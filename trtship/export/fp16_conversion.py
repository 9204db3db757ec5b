"""Converting a graph to FP16, with a search for the nodes that must stay in FP32 to pass the parity check."""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial

from torch import nn

from trtship.bundle import ModelSpec, Precision
from trtship.errors import ExportError, ParityError
from trtship.export.parity import check_parity
from trtship.export.samples import load_sample_inputs
from trtship.graphs.compare import find_layer_mismatches
from trtship.graphs.editing import WEIGHTED_OPS, get_layer_name, get_name, parse_model, serialize_model
from trtship.graphs.fp16 import convert_to_fp16, emulate_fp16
from trtship.graphs.runner import GraphRunner
from trtship.progress import track_step
from trtship.runtime.parity import TOLERANCE, compute_output_error

log = logging.getLogger(__name__)

_MAX_TRIAL_COUNT = 32
_MAX_SEARCH_ERROR = TOLERANCE[Precision.FP16] * 2 / 3  # a margin for other images, and for an engine's own rounding
_MAX_LOGGED_LAYERS = 4


@dataclass(frozen=True)
class Fp16Graphs:
    """An FP16 graph that passed the parity check."""

    graph: bytes
    emulated_graph: bytes
    added_fp32_nodes: tuple[str, ...] = ()  # the result of the search


def create_fp16_graphs(module: nn.Module, fp32_graph: bytes, spec: ModelSpec, fp32_nodes: set[str]) -> Fp16Graphs:
    """Convert `fp32_graph` except for `fp32_nodes`, and for any other nodes that make it differ from `module`.

    Raises:
        ExportError: The parity check fails, and the search leaves no weighted layer in FP16.
    """
    try:
        return _convert_and_check(module, fp32_graph, spec, fp32_nodes)
    except ExportError as error:
        nodes = {get_name(node): node for node in parse_model(fp32_graph).graph if node.name not in fp32_nodes}
        with track_step("Searching for the layers that need FP32"):
            added_nodes = search_fp32_nodes(list(nodes), _create_error_function(fp32_graph, spec, fp32_nodes))
        if not any(nodes[name].op_type in WEIGHTED_OPS for name in nodes.keys() - set(added_nodes)):
            raise ParityError(f"{error.reason} No convolution or linear layer passes in FP16.") from error
    graphs = _convert_and_check(module, fp32_graph, spec, fp32_nodes, added_nodes)
    layer_names = [get_layer_name(nodes[name]) for name in added_nodes[:_MAX_LOGGED_LAYERS]]
    log.info(
        "%d of %d nodes are kept in FP32 to pass the FP16 parity check: %s",
        len(added_nodes),
        len(nodes),
        ", ".join(layer_names + ["..."] * (len(added_nodes) > _MAX_LOGGED_LAYERS)),
    )
    return graphs


def search_fp32_nodes(names: Sequence[str], measure_error: Callable[[Collection[str]], float]) -> tuple[str, ...]:
    """Return the nodes in `names` to keep in FP32. `measure_error` takes such nodes, and returns the output error.

    All nodes start in FP32. Consecutive segments are moved to FP16, largest first, and a segment that exceeds the error
    limit is bisected. The result is therefore within the limit even if the search stops at `_MAX_TRIAL_COUNT`.
    """
    fp32_names, failed_segments, trial_count = set(names), deque([names]), 0
    while failed_segments and trial_count < _MAX_TRIAL_COUNT:
        segment = failed_segments.popleft()
        if len(segment) < 2:
            continue
        first_half, second_half = segment[: len(segment) // 2], segment[len(segment) // 2 :]
        for half in (first_half, second_half):
            if half is second_half and fp32_names.isdisjoint(first_half):
                failed_segments.append(half)  # with the first half, it is the segment that has already failed
                continue
            trial_count += 1
            if measure_error(fp32_names.difference(half)) <= _MAX_SEARCH_ERROR:
                fp32_names.difference_update(half)
            else:
                failed_segments.append(half)
    return tuple(name for name in names if name in fp32_names)


def _convert_graph(fp32_graph: bytes, fp32_nodes: Collection[str]) -> tuple[bytes, bytes]:
    graph = serialize_model(convert_to_fp16(parse_model(fp32_graph), fp32_nodes))
    return graph, serialize_model(emulate_fp16(parse_model(graph)))


def _convert_and_check(
    module: nn.Module, fp32_graph: bytes, spec: ModelSpec, fp32_nodes: set[str], added_nodes: tuple[str, ...] = ()
) -> Fp16Graphs:
    graph, emulated_graph = _convert_graph(fp32_graph, fp32_nodes.union(added_nodes))
    check_parity(module, emulated_graph, Precision.FP16, spec, partial(find_layer_mismatches, fp32_graph, graph))
    return Fp16Graphs(graph, emulated_graph, added_nodes)


def _create_error_function(
    fp32_graph: bytes, spec: ModelSpec, fp32_nodes: set[str]
) -> Callable[[Collection[str]], float]:
    batches = load_sample_inputs(spec.preprocessing)
    expected_outputs = list(map(GraphRunner(fp32_graph), batches))

    def measure_error(added_nodes: Collection[str]) -> float:
        """Return the largest error on the sample images, or the first one that exceeds the limit."""
        max_error = 0.0
        try:
            runner = GraphRunner(_convert_graph(fp32_graph, fp32_nodes.union(added_nodes))[1])
            for batch, expected in zip(batches, expected_outputs, strict=True):
                max_error = max(max_error, compute_output_error(expected, runner(batch), spec))
                if max_error > _MAX_SEARCH_ERROR:
                    break
        except Exception:  # ONNX Runtime's exceptions have no common base class
            return math.inf
        return max_error

    return measure_error

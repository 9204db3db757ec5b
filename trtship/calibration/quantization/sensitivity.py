"""Measuring the sensitivity of the model's outputs to each activation, by perturbing one scale group at a time.

Rounding and clipping are measured separately. In a detector's late layers the few largest activations encode the
objects, so clipping them costs far more accuracy than their squared error suggests. In early layers the rounding
error dominates.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtship.calibration.options import Method
from trtship.calibration.quantization.partitioning import PartitionedGraph
from trtship.calibration.quantization.qdq_placement import ISOLATION_OP, ScaleGroup, get_consumer_type
from trtship.calibration.quantization.ranges import QuantParams, TensorHistogram
from trtship.evaluation.tasks.interface import Estimator
from trtship.graphs.editing import get_name
from trtship.progress import track_iteration
from trtship.runtime.cpu import parallel_map
from trtship.types import Float32Array

# These roughly preserve the magnitude of an input error, so their output's sensitivity is a proxy for their input's.
_ERROR_PRESERVING_OPS = {"Add", "Clip", "Concat", "Gelu", "HardSwish", "LeakyRelu", "MaxPool", "Relu", "Resize"}
_PROBE_BUDGET = 220  # scale groups times images, so a deeper model is measured on fewer images
_MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT = 2, 8
_CLIPPING_FRACTION = 0.75  # of the MSE-optimal range: low enough that clipping occurs in a sample of a few images


@dataclass(frozen=True)
class TensorSensitivity:
    """The model's output error per unit of a tensor's mean squared error, from rounding and from clipping."""

    rounding: float
    clipping: float

    def predict_error(self, params: QuantParams) -> float:
        return self.rounding * params.rounding_mse + self.clipping * params.clipping_mse


class _SensitivityProbe:
    """The rounding and clipping perturbations of one scale group, and their mean squared errors on `histogram`."""

    def __init__(self, group: ScaleGroup, histogram: TensorHistogram) -> None:
        self.group = group
        params = histogram.compute_params(Method.MSE, symmetric=True)
        self._scale, self._threshold = np.float32(params.scale), np.float32(_CLIPPING_FRACTION * 127 * params.scale)
        self.rounding_mse = params.rounding_mse
        self.clipping_mse = histogram.compute_clipping_mse(float(self._threshold))

    def round_tensor(self, tensor: Float32Array) -> Float32Array:
        return np.asarray(np.rint(tensor / self._scale) * self._scale)

    def clip_tensor(self, tensor: Float32Array) -> Float32Array:
        return tensor.clip(-self._threshold, self._threshold)


def measure_tensor_sensitivity(
    model: ir.Model,
    primary_groups: Sequence[ScaleGroup],
    secondary_groups: Collection[ScaleGroup],
    histograms: Mapping[str, TensorHistogram],
    estimator: Estimator,
    load_inputs: Callable[[int], Sequence[Float32Array]],
) -> dict[str, TensorSensitivity]:
    """Return the sensitivity of every tensor in `primary_groups` and `secondary_groups`, by name.

    Every primary group is measured. A secondary group is measured only if no measured tensor is a proxy for it.
    `load_inputs(count)` returns the `count` most informative inputs.
    """
    values = ir.convenience.create_value_mapping(model.graph)
    measured_groups, proxies = list(primary_groups), {name: name for group in primary_groups for name in group}
    for group in secondary_groups:
        proxy = next(filter(None, (_find_proxy_tensor(values[name], proxies) for name in group)), None)
        if proxy is None:
            measured_groups.append(group)
        proxies |= {name: proxy or name for name in group if name not in proxies}

    graph = PartitionedGraph(model, {name for group in measured_groups for name in group})
    probes = [
        _SensitivityProbe(group, sum((histograms[name] for name in group), TensorHistogram()))
        for group in measured_groups
    ]
    output_errors = np.zeros((len(probes), 2))
    inputs = load_inputs(int(np.clip(_PROBE_BUDGET // len(probes), _MIN_IMAGE_COUNT, _MAX_IMAGE_COUNT)))
    for batch in track_iteration(inputs, "Measuring sensitivity", len(inputs)):
        output_errors += _measure_output_errors(graph, probes, estimator, batch)

    sensitivities = {}
    for probe, (rounding_error, clipping_error) in zip(probes, output_errors.tolist(), strict=True):
        rounding = rounding_error / probe.rounding_mse if probe.rounding_mse else 0
        # A few images may have no values above the threshold, so the rounding sensitivity is a lower bound.
        clipping = max(clipping_error / probe.clipping_mse if probe.clipping_mse else 0, rounding)
        sensitivities.update(dict.fromkeys(probe.group, TensorSensitivity(rounding, clipping)))
    return {name: sensitivities[proxy] for name, proxy in proxies.items()}


def _measure_output_errors(
    graph: PartitionedGraph, probes: list[_SensitivityProbe], estimator: Estimator, batch: Float32Array
) -> list[list[float]]:
    """Return each probe's output errors on `batch`, as [rounding, clipping]."""
    baseline = graph.compute_baseline(batch)
    expected = estimator.summarize_outputs(graph.get_outputs(baseline))

    def run_probe(probe: _SensitivityProbe) -> list[float]:
        perturbed_outputs = (
            graph.compute_perturbed_outputs(baseline, probe.group, perturb)
            for perturb in (probe.round_tensor, probe.clip_tensor)
        )
        return [
            estimator.compute_error(expected, estimator.summarize_outputs(outputs)) for outputs in perturbed_outputs
        ]

    return list(parallel_map(run_probe, probes))


def _find_proxy_tensor(value: ir.Value, proxies: Mapping[str, str]) -> str | None:
    """Return a measured tensor that `value` reaches through only SiLU and `_ERROR_PRESERVING_OPS`, if there is one."""
    if value.name in proxies:
        return proxies[get_name(value)]
    is_silu_input = get_consumer_type(value) == "SiLU"
    consumers = [consumer for consumer in value.consumers() if not is_silu_input or consumer.op_type == "Mul"]
    if not is_silu_input and any(consumer.op_type not in _ERROR_PRESERVING_OPS for consumer in consumers):
        return None
    # The sensitivity of a tensor with an isolated copy omits the head layer, so that tensor is not a valid proxy.
    outputs = [
        consumer.outputs[0]
        for consumer in consumers
        if all(successor.op_type != ISOLATION_OP for successor in consumer.successors())
    ]
    return next(filter(None, (_find_proxy_tensor(output, proxies) for output in outputs)), None)

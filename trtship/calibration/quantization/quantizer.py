"""Calibrating an FP32 graph once, and building INT8 graphs from it for any target and any subset of layers."""

import itertools
import logging
import time
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from trtship.bundle import ModelSpec, QuantizationTarget
from trtship.bundle.input_spec import INPUT_NAME
from trtship.calibration.options import Method
from trtship.calibration.quantization.equalization import equalize_channels
from trtship.calibration.quantization.gptq import QuantizedWeight, quantize_weights_gptq
from trtship.calibration.quantization.layers import find_quantizable_layers, get_weights
from trtship.calibration.quantization.qdq_insertion import compute_weight_scales, insert_qdq_nodes
from trtship.calibration.quantization.qdq_placement import (
    QdqPlacement,
    ScaleGroup,
    isolate_head_inputs,
    place_qdq_at_inputs,
    place_qdq_at_inputs_and_outputs,
)
from trtship.calibration.quantization.ranges import HistogramSample, QuantParams, TensorHistogram
from trtship.calibration.quantization.sensitivity import TensorSensitivity, measure_tensor_sensitivity
from trtship.calibration.quantization.statistics import CalibrationInputs, collect_statistics
from trtship.errors import CalibrationError
from trtship.evaluation.tasks import create_estimator
from trtship.export.samples import load_sample_inputs
from trtship.graphs.cost import compute_mac_fraction, measure_layer_costs
from trtship.graphs.editing import get_layer_name, get_name, parse_model, serialize_model
from trtship.graphs.overflow import FP16_MIN_NORMAL
from trtship.graphs.qdq import is_symmetric
from trtship.runtime.imaging.preprocessing import build_normalization_lut
from trtship.types import Float32Array

log = logging.getLogger(__name__)

_EQUALIZATION_IMAGE_COUNT = 32
_MIN_INPUT_AMAX = 127 * FP16_MIN_NORMAL  # a smaller amax needs a scale that underflows in TensorRT's FP16 graph
_SIGMOID_PARAMS = QuantParams(scale=1 / 255, zero_point=0)


class Quantizer:
    """The equalized graph and its calibration statistics.

    Layers are identified by node name. Each method's `layers` argument is the subset of `quantizable_layers` to
    quantize.

    Attributes:
        quantizable_layers: The layers that can run in INT8.
        nodes: Every node by name, in topological order.
        display_names: The name shown to users for each node, which is its PyTorch module's where that is known.
        layer_costs: The cost of each weighted layer.
    """

    def __init__(
        self,
        fp32_graph: bytes,
        spec: ModelSpec,
        inputs: CalibrationInputs,
        ranked_input_indices: Sequence[int],
        method: Method,
        fp32_nodes: Collection[str],
    ) -> None:
        """Equalize `fp32_graph`, and collect its statistics on `inputs`.

        Sensitivity is measured on the first inputs in `ranked_input_indices`. `fp32_nodes` are neither quantized nor
        converted to FP16. Raises CalibrationError if no layer is quantizable or an activation is not finite.
        """
        self._spec, self._inputs, self._ranked_input_indices = spec, inputs, ranked_input_indices
        self._method, self._fp32_nodes = method, fp32_nodes
        self._model = model = parse_model(fp32_graph)
        self.nodes = {get_name(node): node for node in model.graph}
        self.display_names = {get_name(node): get_layer_name(node) for node in model.graph}
        self.layer_costs = measure_layer_costs(model, spec.input_shape)
        self.quantizable_layers = _require_layers(find_quantizable_layers(model.graph, self.layer_costs, fp32_nodes))

        # Add the bundled sample images, so that channels inactive on a low-diversity calibration set, such as one
        # camera's frames, get a representative amax.
        first_inputs = (inputs[index] for index in range(min(len(inputs), _EQUALIZATION_IMAGE_COUNT)))
        equalization_inputs = itertools.chain(first_inputs, load_sample_inputs(spec.preprocessing))
        equalize_channels(model, self.quantizable_layers, equalization_inputs)
        isolate_head_inputs(model.graph, self.quantizable_layers)

        start_time = time.perf_counter()
        tensors = {
            name for target in QuantizationTarget for group in self._find_calibrated_groups(target) for name in group
        }
        self._histograms, self._hessians = collect_statistics(model, tensors, self.quantizable_layers, inputs)
        log.debug("Collected ranges in %.2f s", time.perf_counter() - start_time)  # parsed by benchmarks/peers/int8
        if INPUT_NAME in tensors:  # cover every pixel value, including those absent from the calibration images
            self._histograms[INPUT_NAME] = TensorHistogram()
            self._histograms[INPUT_NAME].add_sample(
                HistogramSample.from_tensor(build_normalization_lut(spec.preprocessing))
            )
        self.quantizable_layers = _require_layers(
            {
                layer
                for layer in self.quantizable_layers
                if self._histograms[self.get_input_name(layer)].amax >= _MIN_INPUT_AMAX
            }
        )
        self._params_cache: dict[tuple[ScaleGroup, bool, str | None], QuantParams] = {}
        self._weight_cache: dict[tuple[str, bytes], QuantizedWeight] = {}

    def compute_placement(self, target: QuantizationTarget, layers: Collection[str]) -> QdqPlacement:
        """Return the Q/DQ placement. Its `layers` omits any that `target` cannot run in INT8."""
        if target == QuantizationTarget.ONNXRUNTIME:
            return place_qdq_at_inputs_and_outputs(self._model.graph, layers, self._fp32_nodes)
        return place_qdq_at_inputs(self._model.graph, layers)

    def compute_int8_mac_fraction(self, target: QuantizationTarget, layers: Collection[str]) -> float:
        return compute_mac_fraction(self.compute_placement(target, layers).layers, self.layer_costs)

    def build_graph(self, target: QuantizationTarget, layers: Collection[str]) -> bytes:
        """Return `target`'s INT8 graph as serialized ONNX."""
        placement = self.compute_placement(target, layers)
        params = {
            name: self._compute_activation_params(target, placement, group)
            for group in placement.scale_groups
            for name in group
        }
        weights = {
            layer: self._quantize_weights(target, layer, params[self.get_input_name(layer)].scale)
            for layer in sorted(placement.layers)
        }
        return serialize_model(
            insert_qdq_nodes(self._model.clone(), target, placement, params, weights, self._fp32_nodes)
        )

    def predict_error(self, target: QuantizationTarget, layers: Collection[str]) -> float:
        """Return the sum of the output errors of all quantized activations and weights. Only ratios are meaningful."""
        placement, activation_error = self.compute_placement(target, layers), 0.0
        for group in placement.scale_groups:
            if group[0] in self._sensitivities:
                params = self._compute_activation_params(target, placement, group)
                activation_error += self._sensitivities[group[0]].predict_error(params)
        return activation_error + sum(self._weight_errors[layer] for layer in sorted(placement.layers))

    def get_input_name(self, layer: str) -> str:
        return get_name(self.nodes[layer].inputs[0])

    def _find_calibrated_groups(self, target: QuantizationTarget) -> list[ScaleGroup]:
        """Return the scale groups whose ranges come from histograms."""
        placement = self.compute_placement(target, self.quantizable_layers)
        return [group for group in placement.scale_groups if group[0] not in placement.sigmoid_outputs]

    @cached_property
    def _sensitivities(self) -> dict[str, TensorSensitivity]:
        def load_inputs(count: int) -> list[Float32Array]:
            return [self._inputs[index] for index in self._ranked_input_indices[:count]]

        return measure_tensor_sensitivity(
            self._model,
            self._find_calibrated_groups(QuantizationTarget.TENSORRT),
            self._find_calibrated_groups(QuantizationTarget.ONNXRUNTIME),
            self._histograms,
            create_estimator(self._spec),
            load_inputs,
        )

    @cached_property
    def _weight_errors(self) -> dict[str, float]:
        """The predicted output error of each layer's weight quantization, treated as rounding noise on its input."""
        return {
            layer: self._sensitivities[self.get_input_name(layer)].rounding
            * self._quantize_weights(QuantizationTarget.TENSORRT, layer, input_scale=1).equivalent_input_mse
            for layer in self.quantizable_layers
        }

    def _compute_activation_params(
        self, target: QuantizationTarget, placement: QdqPlacement, group: ScaleGroup
    ) -> QuantParams:
        if len(group) == 1 and group[0] in placement.sigmoid_outputs:
            return _SIGMOID_PARAMS
        activation_function = placement.activation_functions.get(group[0]) if len(group) == 1 else None
        symmetric = is_symmetric(target)
        if (key := (group, symmetric, activation_function)) not in self._params_cache:
            method, clipping_weight = Method.MAX if INPUT_NAME in group else self._method, 1.0
            if method == Method.AUTO and (sensitivity := self._sensitivities[group[0]]).rounding:
                clipping_weight = sensitivity.clipping / sensitivity.rounding
            histogram = sum((self._histograms[name] for name in group), TensorHistogram())
            self._params_cache[key] = histogram.compute_params(
                method, symmetric=symmetric, clipping_weight=clipping_weight, activation_function=activation_function
            )
        return self._params_cache[key]

    def _quantize_weights(self, target: QuantizationTarget, layer: str, input_scale: float) -> QuantizedWeight:
        scales, max_quantized_value = compute_weight_scales(self.nodes[layer], target, input_scale)
        # Most layers have the same scales for every target, so GPTQ runs once for them.
        if (key := (layer, scales.tobytes())) not in self._weight_cache:
            weights = np.asarray(get_weights(self.nodes[layer]), np.float32)
            self._weight_cache[key] = quantize_weights_gptq(weights, scales, max_quantized_value, self._hessians[layer])
        return self._weight_cache[key]


def _require_layers(layers: set[str]) -> set[str]:
    if not layers:
        raise CalibrationError(
            "The model has no convolution or linear layer that can be quantized to INT8.",
            remedy="Convert it without --calibration, and use FP16.",
        )
    return layers

"""Searching for the fewest layers to exclude from quantization so that a graph meets its accuracy budget."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtship.bundle import QuantizationTarget
from trtship.calibration.quantization.quantizer import Quantizer
from trtship.types import Float64Array

log = logging.getLogger(__name__)

# The drop on other images can exceed the estimate by _SAFETY_FACTOR. The search divides the budget by it for as long as
# a low-cost exclusion remains: one that leaves _LOW_COST_MAC_FRACTION of the MACs in INT8, and reduces the predicted
# error by the fraction _MIN_ERROR_REDUCTION.
_SAFETY_FACTOR = 2
_LOW_COST_MAC_FRACTION = 0.85
_MIN_ERROR_REDUCTION = 0.03
_MIN_INT8_MAC_FRACTION = 0.5  # no candidate has a smaller fraction of its MACs in INT8
_MAX_TRIALS = 5
_OVERSHOOT = 1.5  # an extra factor on the predicted drop for the last two trials, if no candidate has passed
_EPSILON = 1e-12

# The layers whose inputs share a scale. They are excluded together, since the input is quantized if any of them is.
LayerGroup = tuple[str, ...]


@dataclass(frozen=True)
class ExclusionCandidate:
    excluded_layers: tuple[str, ...]  # in the order of exclusion
    int8_mac_fraction: float
    predicted_error: float  # from `Quantizer.predict_error`


def compute_layer_sensitivity(quantizer: Quantizer, target: QuantizationTarget) -> dict[LayerGroup, float]:
    """Return, for each layer group, the fraction of the predicted error that excluding only that group removes."""
    layers = quantizer.quantizable_layers
    int8_layers = quantizer.compute_placement(target, layers).layers
    sorted_layers = [name for name in quantizer.nodes if name in int8_layers]
    layer_groups = [
        tuple(layer for layer in sorted_layers if quantizer.get_input_name(layer) in scale_group)
        for scale_group in quantizer.compute_placement(QuantizationTarget.TENSORRT, layers).scale_groups
    ]
    total_error = quantizer.predict_error(target, layers)
    return {
        group: (total_error - quantizer.predict_error(target, layers - set(group))) / (total_error or 1)
        for group in layer_groups
        if group
    }


def create_candidates(
    quantizer: Quantizer, target: QuantizationTarget, sensitivities: Mapping[LayerGroup, float]
) -> list[ExclusionCandidate]:
    """Return candidates that exclude progressively more layers, starting with none.

    Groups are excluded in decreasing order of their sensitivity per unit of time that INT8 saves in them.
    """
    layers = quantizer.quantizable_layers

    def compute_priority(group: LayerGroup) -> float:
        return sensitivities[group] / sum(quantizer.layer_costs[layer].int8_saving for layer in group)

    mac_fraction = quantizer.compute_int8_mac_fraction(target, layers)
    candidates = [ExclusionCandidate((), mac_fraction, quantizer.predict_error(target, layers))]
    for group in sorted(sensitivities, key=compute_priority, reverse=True):
        excluded_layers = (*candidates[-1].excluded_layers, *group)
        int8_layers = layers - set(excluded_layers)
        mac_fraction = quantizer.compute_int8_mac_fraction(target, int8_layers)
        if mac_fraction >= _MIN_INT8_MAC_FRACTION:
            candidates.append(
                ExclusionCandidate(excluded_layers, mac_fraction, quantizer.predict_error(target, int8_layers))
            )
    return candidates


def search_candidates(
    candidates: Sequence[ExclusionCandidate],
    max_drop: float,
    build_graph: Callable[[ExclusionCandidate], bytes],
    estimate_drop: Callable[[bytes], float],
) -> tuple[ExclusionCandidate, bytes]:
    """Return the earliest candidate found to meet `max_drop`, and its graph, after at most `_MAX_TRIALS` trials.

    This is an interpolation search: the trials so far give the ratio of drop to predicted error, and the next trial is
    the first candidate expected to pass. If no trial passes, the one with the smallest drop is returned.
    """
    predicted_errors = np.array([candidate.predicted_error for candidate in candidates]) + _EPSILON
    drop_limits = _compute_drop_limits(candidates, predicted_errors, max_drop)
    drops: dict[int, float] = {}
    best_result = None
    failing_index, passing_index, index = -1, len(candidates), 0
    for remaining_trials in reversed(range(_MAX_TRIALS)):
        graph = build_graph(candidates[index])
        drops[index] = drop = estimate_drop(graph) + _EPSILON
        log.debug("Estimated accuracy drop: %.2f points, with a limit of %.2f", drop, drop_limits[index])
        failing_index, passing_index = (failing_index, index) if drop <= drop_limits[index] else (index, passing_index)
        has_passed = passing_index < len(candidates)
        if index == passing_index or (not has_passed and drop == min(drops.values())):
            best_result = candidates[index], graph

        tried_indices, open_indices = sorted(drops), np.arange(failing_index + 1, passing_index)
        log_ratios = [np.log(drops[tried_index] / predicted_errors[tried_index]) for tried_index in tried_indices]
        ratios = np.exp(np.interp(open_indices, tried_indices, log_ratios))
        overshoot = _OVERSHOOT if remaining_trials <= 2 and not has_passed else 1
        feasible_indices = open_indices[
            overshoot * ratios * predicted_errors[open_indices] <= drop_limits[open_indices]
        ]
        if not len(feasible_indices) and (has_passed or not len(open_indices)):
            break
        index = int(feasible_indices[0] if len(feasible_indices) else open_indices[-1])
    assert best_result is not None
    return best_result


def _compute_drop_limits(
    candidates: Sequence[ExclusionCandidate], predicted_errors: Float64Array, max_drop: float
) -> Float64Array:
    """Return each candidate's limit: `max_drop`, divided by `_SAFETY_FACTOR` if a low-cost exclusion follows it."""
    mac_fractions = np.array([candidate.int8_mac_fraction for candidate in candidates[1:]])
    reduces_error = predicted_errors[1:] <= (1 - _MIN_ERROR_REDUCTION) * predicted_errors[:-1]
    low_cost_indices = np.flatnonzero((mac_fractions >= _LOW_COST_MAC_FRACTION) & reduces_error)
    return np.where(np.arange(len(candidates)) <= low_cost_indices.max(initial=-1), max_drop / _SAFETY_FACTOR, max_drop)

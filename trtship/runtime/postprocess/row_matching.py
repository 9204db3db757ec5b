"""Matching the rows of two outputs by content, for a network that sorts or selects its rows with TopK or NMS.

A small numerical error reorders rows with similar scores, and replaces rows near the cut-off score with others.
"""

import heapq
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trtship.runtime.postprocess.interface import Alignment
from trtship.types import Float32Array, Float64Array, IndexArray

MAX_SORTED_ROWS = 4096  # matching takes memory in the square of the row count

# A score is near the cut-off if it exceeds it by less than these fractions of the cut-off or of the scores' range.
_CUTOFF_MARGIN, _RANGE_MARGIN = 0.1, 0.02
_MAX_REPLACED_FRACTION = 0.5
# Rows that are not selected by their own score, such as DETR's queries, may be replaced only if few and negligible.
_NEGLIGIBLE_SCORE, _MAX_NEGLIGIBLE_FRACTION = 0.05, 0.05
_MAX_NMS_CONFIDENCE = 0.25  # the usual threshold of an NMS inside a graph, which pads its output with zeros


@dataclass(frozen=True, eq=False)
class RowTable:
    """One image's rows."""

    scores: Float32Array  # (rows,)
    parts: list[Float32Array]  # (rows, values) arrays, each with values of similar magnitude


def is_sorted_descending(scores: Float32Array) -> bool:
    """Whether `scores` never increase and are not all equal."""
    return bool(scores[0] > scores[-1] and (scores[1:] <= scores[:-1]).all())


def align_rows(expected: RowTable, actual: RowTable, is_selected_by_score: bool) -> Alignment:
    """Pair each row with the most similar one, and omit the least similar pairs near the cut-off score."""
    # The largest norm, not the mean: most scores are tiny, so a change in a low score would outweigh a different box.
    scales = [float(np.linalg.norm(part, axis=1).max()) or 1.0 for part in expected.parts]
    expected_rows, actual_rows = (
        np.hstack([part / scale for part, scale in zip(table.parts, scales, strict=True)])
        for table in (expected, actual)
    )
    distances = compute_squared_distances(expected_rows, actual_rows)

    score_limit, max_fraction = _NEGLIGIBLE_SCORE, _MAX_NEGLIGIBLE_FRACTION
    if is_selected_by_score:
        score_limit, max_fraction = _compute_cutoff_limit(expected.scores), _MAX_REPLACED_FRACTION
    expected_indices, actual_indices = assign_rows(distances, is_deferred=expected.scores <= score_limit)
    is_near_cutoff = np.maximum(expected.scores[expected_indices], actual.scores[actual_indices]) <= score_limit
    order = np.argsort(-distances[expected_indices, actual_indices], kind="stable")
    is_compared = np.ones(len(order), bool)
    is_compared[order[is_near_cutoff[order]][: int(max_fraction * len(order))]] = False

    pairs = [
        (expected_part[expected_indices], actual_part[actual_indices])
        for expected_part, actual_part in zip(expected.parts, actual.parts, strict=True)
    ]
    alignment = [(expected_part[is_compared], actual_part[is_compared]) for expected_part, actual_part in pairs]
    # The boxes above the cut-off are also compared alone, since the many others would dilute their error.
    return [*alignment, (pairs[0][0][~is_near_cutoff], pairs[0][1][~is_near_cutoff])]


def compute_squared_distances(first: Float32Array | Float64Array, second: Float32Array | Float64Array) -> Float64Array:
    """The squared Euclidean distance between each row of `first` and each row of `second`."""
    first, second = first.astype(np.float64), second.astype(np.float64)
    distances = np.square(first).sum(axis=1)[:, None] + np.square(second).sum(axis=1) - 2 * first @ second.T
    return np.asarray(np.maximum(distances, 0))


def assign_rows(costs: Float64Array, is_deferred: NDArray[np.bool_] | None = None) -> tuple[IndexArray, IndexArray]:
    """Greedily pair the rows of `costs` with its columns, lowest cost first. An infinite cost forbids a pair.

    The rows in the mask `is_deferred` are paired last. A minimum-sum assignment would break exact pairs to accommodate
    the rows that have no counterpart.
    """
    is_deferred = np.zeros(len(costs), bool) if is_deferred is None else is_deferred
    penalties, pairs = np.zeros(costs.shape[1]), []
    queue = [(bool(is_deferred[row]), costs[row].min(), row) for row in range(len(costs) if costs.size else 0)]
    heapq.heapify(queue)
    while queue:
        priority, queued_cost, row = heapq.heappop(queue)
        available_costs = costs[row] + penalties
        cost = available_costs[column := available_costs.argmin()]
        if cost > 2 * abs(queued_cost):  # its best column was taken; the factor bounds how often a row is queued again
            heapq.heappush(queue, (priority, cost, row))
        elif np.isfinite(cost):
            penalties[column] = np.inf
            pairs.append((row, column))
    rows, columns = np.array(pairs, np.intp).reshape(-1, 2).T
    return rows, columns


def _compute_cutoff_limit(scores: Float32Array) -> float:
    """The highest score at which a row may be replaced by another."""
    cutoff = float(scores.min())
    if cutoff == 0:
        cutoff = float(scores[scores > 0].min(initial=_MAX_NMS_CONFIDENCE))
    return cutoff + max(_CUTOFF_MARGIN * abs(cutoff), _RANGE_MARGIN * float(np.ptp(scores)))

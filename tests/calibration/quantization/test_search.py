import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trtship.calibration.quantization.search import ExclusionCandidate, search_candidates


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=30), st.floats(0.01, 10), st.floats(0.1, 10))
def test_search_excludes_fewest_layers_when_drop_is_proportional_to_prediction(layer_errors, max_drop, drop_per_error):
    predicted_errors = np.cumsum(layer_errors)[::-1]
    drops = drop_per_error * predicted_errors
    candidates = [ExclusionCandidate(tuple(range(index)), 0.8, error) for index, error in enumerate(predicted_errors)]
    # The stub graph of a candidate is its index.
    candidate, index = search_candidates(candidates, max_drop, candidates.index, drops.__getitem__)
    passing_indices, last_index = np.flatnonzero(drops + 1e-9 <= max_drop), len(candidates) - 1
    assert candidate == candidates[index]
    assert index <= (passing_indices[0] if len(passing_indices) else last_index)
    assert drops[index] <= max_drop or index == last_index

"""The agreement between two models' predictions, which needs no ground truth."""

from collections.abc import Iterable

from trtship.evaluation.tasks import find_matcher
from trtship.runtime.results import ALL_CLASSES, PredictOptions, Result
from trtship.types import Float64Array

# The threshold is far below the default of 0.25, so a score that goes from 0.26 to 0.24 counts as a small change.
COMPARISON_OPTIONS = PredictOptions(confidence=0.05, top_k=ALL_CLASSES)


def compute_agreement(expected: Iterable[Result], actual: Iterable[Result]) -> float | None:
    """Return the fraction of the total score that both models assign to the same classes or boxes, from 0 to 1.

    It depends on the magnitude of the scores: halving all of them gives 0.5. Predict both sets of results with
    `COMPARISON_OPTIONS`. Returns None if neither model detects anything.
    """
    shared_score = total_score = 0.0
    for expected_result, actual_result in zip(expected, actual, strict=True):
        matcher = find_matcher(expected_result)
        numerator, denominator = matcher.compute_overlap(matcher.match_scores(expected_result, actual_result))
        shared_score += numerator
        total_score += denominator
    return shared_score / total_score if total_score else None


def match_scores(expected: Result, actual: Result) -> Float64Array:
    """Return a (predictions, 2) array of both models' scores for each class or box. A missing box scores 0."""
    return find_matcher(expected).match_scores(expected, actual)

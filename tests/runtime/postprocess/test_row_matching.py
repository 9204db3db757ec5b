"""Parity, reference outputs and the label-free estimate for heads that sort or select their rows."""

import numpy as np
import pytest

from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec, RawHead
from trtship.bundle.heads.detection import BoxFormat
from trtship.evaluation.tasks.detection import DetectionEstimator
from trtship.runtime.parity import compute_output_error
from trtship.runtime.reference import ReferenceOutputs

INPUT_SPEC, LABELS = InputSpec.for_yolo(64), tuple(map(str, range(80)))
DETECT_SPEC = ModelSpec(LABELS, INPUT_SPEC, DecodedBoxHead(100, False, False, BoxFormat.XYXY, True, nms=False))
# For each case, the spec and a function from (1, rows, 6) to its outputs.
CASES = {
    "detect": (DETECT_SPEC, lambda rows: [rows]),
    "scores": (ModelSpec(("a",), INPUT_SPEC, DecodedBoxHead(100, True, False)), lambda rows: [rows[..., :5].mT]),
    "raw": (ModelSpec((), INPUT_SPEC, RawHead(((100, 6),))), lambda rows: [rows]),
    "raw-split": (
        ModelSpec((), INPUT_SPEC, RawHead(((100, 4), (100,), (100,)))),
        lambda rows: [rows[..., :4], rows[..., 4], rows[..., 5]],
    ),
}


def select_top_rows(noise=0.0):
    """Return the top 100 of 1000 rows, after a relative `noise` is added to their scores. Three are confident."""
    rng = np.random.default_rng(0)
    corners, scores = rng.uniform(0, 40, (1000, 2)), rng.uniform(0.009, 0.01, 1000)
    scores[:3] = 0.9, 0.8999, 0.5
    scores *= 1 + noise * np.tile([-1, 1], 500) * rng.random(1000)
    rows = np.column_stack([corners, corners + rng.uniform(5, 24, (1000, 2)), scores, rng.integers(0, 79, 1000)])
    return rows[np.argsort(-scores)[:100]][None].astype(np.float32)


@pytest.mark.parametrize("case", CASES)
def test_reordered_and_replaced_rows_match(case):
    spec, to_outputs = CASES[case]
    expected, actual = select_top_rows(), select_top_rows(noise=0.005)
    assert set(expected[0, :, 0]) != set(actual[0, :, 0]) and expected[0, 0, 0] != actual[0, 0, 0]
    assert compute_output_error(to_outputs(expected), to_outputs(actual), spec) < 0.005
    images = [np.zeros((64, 64, 3), np.uint8)]
    reference = ReferenceOutputs.from_network(images, lambda _: to_outputs(expected), spec)
    assert reference.compute_error(lambda _: to_outputs(actual), spec) < 0.005


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("fault", ["shifted", "one box", "misassigned", "scores", "missing", "nan"])
def test_incorrect_rows_do_not_match(case, fault):
    spec, to_outputs = CASES[case]
    expected, actual = select_top_rows(), select_top_rows(noise=0.005)
    rows = actual[0]
    if fault == "shifted":
        rows[:, :4] += 3
    elif fault == "one box":
        rows[2, :4] += 5
    elif fault == "misassigned":
        rows[:, :4] = np.roll(rows[:, :4], 1, axis=0)
    elif fault == "scores":
        rows[:, 4] *= 0.9
    elif fault == "missing":
        rows[2:-1] = rows[3:].copy()
    else:
        rows[-1, 0] = np.nan
    assert compute_output_error(to_outputs(expected), to_outputs(actual), spec) > 0.05


def test_adjacent_class_index_does_not_match():
    expected, actual = select_top_rows(), select_top_rows()
    actual[0, 2, 5] += 1
    assert compute_output_error([expected], [actual], DETECT_SPEC) > 0.1


@pytest.mark.parametrize(("score", "matches"), [(0.251, True), (0.9, False)])
def test_nms_output_may_lose_only_a_box_at_its_threshold(score, matches):
    expected, actual = np.zeros((2, 1, 100, 6), np.float32)
    expected[0, 0] = 10, 10, 30, 30, score, 4
    assert (compute_output_error([expected], [actual], DETECT_SPEC) < 0.03) == matches


def test_unsorted_raw_rows_are_compared_by_index():
    expected = np.random.default_rng(0).random((1, 100, 6), np.float32)
    assert compute_output_error([expected], [expected[:, ::-1]], CASES["raw"][0]) > 0.1


def test_estimator_pairs_candidates_by_content():
    estimator, shifted = DetectionEstimator(DETECT_SPEC), select_top_rows(noise=0.005)
    shifted[..., :4] += 3
    expected, reordered, incorrect = (
        estimator.summarize_outputs([rows]) for rows in (select_top_rows(), select_top_rows(noise=0.005), shifted)
    )
    assert estimator.compute_error(expected, reordered) < 1e-3 < 0.1 < estimator.compute_error(expected, incorrect)


def test_row_with_unstable_low_score_keeps_its_box():
    expected, actual = np.tile(np.float32([1, 1, 5, 5, 0.001, 0]), (2, 1, 100, 1))
    expected[0, :3] = [5, 5, 60, 60, 0.95, 1], [18, 12, 45, 43, 0.04, 2], [8, 16, 48, 51, 0.001, 2]
    actual[0, :3] = [5, 5, 60, 60, 0.95, 1], [18, 12, 45, 43, 0.015, 2], [20, 34, 36, 44, 0.001, 3]
    expected[0, 3] = actual[0, 3] = [8, 16, 48, 51, 0.001, 5]
    assert compute_output_error([expected], [actual], DETECT_SPEC) < 0.03

"""The label-free estimates of the accuracy drop."""

import numpy as np
import pytest

from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec, Verdict
from trtship.bundle.heads.raw import RawHead
from trtship.evaluation.comparison import UnlabelledReference
from trtship.runtime.postprocess.scores import softmax

INPUT_SPEC = InputSpec.for_yolo(640)


def split_into_batches(outputs):
    """Convert an (images, ...) array to one list of outputs per image, with a batch size of 1."""
    return [[output[None].astype(np.float32)] for output in outputs]


@pytest.mark.parametrize(("class_count", "noise_std"), [(2, 0.3), (10, 0.3), (10, 1)])
def test_top1_estimate_approximates_true_drop_better_than_flip_rate(class_count, noise_std):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (100_000, class_count))
    noisy_logits = logits + rng.normal(0, noise_std, logits.shape)
    probabilities, noisy_predictions = softmax(logits), noisy_logits.argmax(axis=1)
    # The model is perfectly calibrated, so a prediction is correct with its probability.
    true_drop = 100 * (probabilities.max(axis=1) - probabilities[np.arange(len(logits)), noisy_predictions]).mean()
    flip_rate = 100 * (logits.argmax(axis=1) != noisy_predictions).mean()
    spec = ModelSpec(tuple(map(str, range(class_count))), INPUT_SPEC)
    reference = UnlabelledReference(spec, split_into_batches(logits[:300]), 0.5)
    assert reference.estimate_drop(split_into_batches(noisy_logits[:300])).value == pytest.approx(true_drop, rel=0.35)
    assert flip_rate > 2.5 * true_drop
    assert reference.estimate_drop(split_into_batches(logits[:300])).high == 0


def test_detection_estimate_is_quadratic_in_box_offset_and_counts_missing_and_extra_boxes():
    rows = np.zeros((20, 8, 5))  # (images, boxes, cxcywh and score)
    rows[..., :2], rows[..., 2:4] = np.arange(8)[:, None] * 70 + 40, 50
    rows[:, :4, 4] = np.random.default_rng(0).uniform(0.3, 0.9, (20, 4))
    spec = ModelSpec(("fire",), INPUT_SPEC, DecodedBoxHead(8, False, False))
    reference = UnlabelledReference(spec, split_into_batches(rows), 0.25)

    def estimate_drop(modified_rows):
        return reference.estimate_drop(split_into_batches(modified_rows)).value

    assert estimate_drop(rows) == pytest.approx(0, abs=1e-6)
    half_pixel_drop, one_pixel_drop = (estimate_drop(rows + np.array([offset, 0, 0, 0, 0])) for offset in (0.5, 1))
    assert half_pixel_drop > 0 and one_pixel_drop == pytest.approx(4 * half_pixel_drop, rel=0.05)
    assert estimate_drop(rows * [1, 1, 1, 1, 0]) > 5
    assert estimate_drop(np.maximum(rows, 0.3)) > 5


@pytest.mark.parametrize(("factor", "expected_drop"), [(1, 0), (1.03, 3), (np.nan, 100), (np.inf, 100)])
def test_raw_estimate_is_relative_error_in_percent(factor, expected_drop):
    outputs = np.random.default_rng(0).normal(size=(20, 6))
    spec = ModelSpec((), INPUT_SPEC, RawHead(((6,),)))
    comparison = UnlabelledReference(spec, split_into_batches(outputs), 0.5).compare(
        split_into_batches(outputs * factor)
    )
    assert comparison.drop.value == pytest.approx(expected_drop, abs=1e-4)
    assert comparison.agreement == pytest.approx(1 - expected_drop / 100, abs=1e-6)
    assert comparison.drop.get_verdict(max_drop=2) == (Verdict.MISSED if expected_drop else Verdict.MET)

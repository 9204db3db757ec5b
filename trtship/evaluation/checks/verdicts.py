"""Judges the measurements of an accuracy check against the accuracy budget."""

from msgspec.structs import replace

from trtship.bundle import AccuracyCheck, Precision, Verdict
from trtship.bundle.calibration_record import CalibrationRecord
from trtship.evaluation.checks.validation_set import MIN_VALIDATION_IMAGES
from trtship.evaluation.metrics.bootstrap import ConfidenceInterval

# mAP and top-1 depend only on the ranking of the scores, but a confidence threshold depends on their magnitude.
_SCORE_RATIO_TOLERANCE = 0.1
_MIN_RECALL_RATIO = 0.95


def judge_check(check: AccuracyCheck, *, max_recall_ratio: float | None, is_held_out: bool) -> AccuracyCheck:
    """Return `check` with the `verdict`, `images_needed` and `refusal` that follow from its other fields.

    `max_recall_ratio` is the upper bound of `check.recall`. `is_held_out` is False for the calibration images.
    """
    drop = ConfidenceInterval(check.drop, check.low, check.high, check.images)
    required_count = drop.estimate_required_images(check.budget) if check.images >= MIN_VALIDATION_IMAGES else None
    check = replace(check, verdict=drop.get_verdict(check.budget), images_needed=required_count)
    verdict, rejection_reason = _determine_verdict(check, max_recall_ratio, is_held_out)
    return replace(check, verdict=verdict, refusal=rejection_reason)


def apply_budget(check: AccuracyCheck, max_drop: float, record: CalibrationRecord | None) -> AccuracyCheck:
    """Judge a stored `check` against `max_drop`.

    A manifest has neither argument of `judge_check`, so the earlier verdict gives conservative values for them.
    """
    if check.budget == max_drop:
        return check
    may_be_calibration_set = (
        record is not None and not record.held_out and check.fp32 is None and check.images == len(record.images)
    )
    return judge_check(
        replace(check, budget=max_drop),
        max_recall_ratio=check.recall if check.verdict == Verdict.MISSED else None,
        is_held_out=check.verdict == Verdict.MET or not may_be_calibration_set,
    )


def _determine_verdict(
    check: AccuracyCheck, max_recall_ratio: float | None, is_held_out: bool
) -> tuple[Verdict, str | None]:
    """Return the verdict, and the reason why the precision must not be the default, if there is one."""
    budget_text = f"the budget is {check.budget:g}"
    drop_text = (
        f"the accuracy drop is {check.drop:.2f} {check.metric} "
        f"(95% confidence interval {check.low:.2f} to {check.high:.2f}), and {budget_text}"
    )
    if check.verdict == Verdict.MISSED:
        return check.verdict, f"{drop_text}."
    if check.scores is not None and abs(check.scores - 1) > _SCORE_RATIO_TOLERANCE:
        return Verdict.MISSED, f"its scores are {check.scores:.0%} of FP32's, which invalidates tuned thresholds."
    if max_recall_ratio is not None and max_recall_ratio < _MIN_RECALL_RATIO:
        return Verdict.MISSED, f"at confidence {check.confidence:g}, its recall is {check.recall:.0%} of FP32's."
    if reason := _get_insufficient_data_reason(check, is_held_out):
        # FP16 has passed the parity check at export, so it can be the default without a conclusive check.
        return Verdict.INCONCLUSIVE, reason if check.precision == Precision.INT8 else None
    if check.drop > check.budget:
        quantity = f"about {check.images_needed:,}" if check.images_needed else "more"
        return check.verdict, f"{drop_text}. The check is inconclusive (needs {quantity} images)."
    if check.verdict == Verdict.INCONCLUSIVE and check.estimate > check.budget:
        return check.verdict, (
            "the check on labelled images is inconclusive, the label-free estimate of the drop is "
            f"{check.estimate:.2f}, and {budget_text}."
        )
    return check.verdict, None


def _get_insufficient_data_reason(check: AccuracyCheck, is_held_out: bool) -> str | None:
    """Return why the validation set cannot confirm the budget, with the remedy, or None if it can."""
    if not is_held_out:
        return f"no images were held out for validation. Pass at least {2 * MIN_VALIDATION_IMAGES} distinct images."
    if check.images < MIN_VALIDATION_IMAGES:
        return f"{check.images} validation images are too few. Pass at least {MIN_VALIDATION_IMAGES}."
    if check.agreement is None:
        return "the model detects nothing in the validation images. Pass images that contain its classes."
    if check.fp32 is not None and check.fp32 <= check.budget:
        return (
            f"FP32's {check.metric} is only {check.fp32:.2f}, so no drop can exceed the budget. Check that the labels "
            "match the model's classes."
        )
    return None

"""Explains how a new accuracy check differs from the one that it replaces."""

import logging

from trtship.bundle import AccuracyCheck

log = logging.getLogger(__name__)


def log_replaced_check(previous: AccuracyCheck, current: AccuracyCheck) -> None:
    """Log a changed outcome with its causes. Log a warning, whatever the outcome, if `current` has less evidence."""
    has_lost_labels = previous.fp32 is not None and current.fp32 is None
    has_gained_labels = previous.fp32 is None and current.fp32 is not None
    is_weaker = has_lost_labels or (current.images < previous.images and not has_gained_labels)
    is_changed = (previous.verdict, bool(previous.refusal)) != (current.verdict, bool(current.refusal))
    if not (is_weaker or is_changed):
        return
    message = (
        f"{current.precision.upper()} on {current.backend} was {_describe_check(previous)}, and is now "
        f"{_describe_check(current)}."
    )
    if bool(previous.refusal) != bool(current.refusal):
        message += f" It can {'no longer' if current.refusal else 'now'} be the default."
    if is_weaker:
        cause = "no labels" if has_lost_labels else "fewer images"
        message += f" The new check is weaker, because it has {cause}. To restore the earlier one, check on its images."
    log.log(logging.WARNING if is_weaker else logging.INFO, "%s", message)


def _describe_check(check: AccuracyCheck) -> str:
    return (
        f"{check.verdict} on {check.images} {'unlabelled' if check.fp32 is None else 'labelled'} images "
        f"(drop {check.low:.2f} to {check.high:.2f}, budget {check.budget:g})"
    )

"""The accuracy budget: the largest acceptable accuracy drop against FP32."""

from dataclasses import dataclass

from trtship.bundle import Task
from trtship.errors import OptionError
from trtship.evaluation.tasks import get_default_max_drop, resolve_confidence_threshold


@dataclass(frozen=True)
class AccuracyBudget:
    """The values of `--max-drop` and `--confidence`. None selects the task's default."""

    max_drop: float | None = None  # in points of the task's metric
    confidence: float | None = None  # the threshold at which scores and recall are compared with FP32's

    def __post_init__(self) -> None:
        if self.max_drop is not None and not 0 <= self.max_drop <= 100:
            raise OptionError(
                f"--max-drop must be from 0 to 100 points, got {self.max_drop}.",
                remedy="Pass a value such as --max-drop 0.5.",
            )
        if self.confidence is not None and not 0.01 <= self.confidence < 1:
            raise OptionError(
                f"--confidence must be at least 0.01 and less than 1, got {self.confidence}.",
                remedy="Pass a value such as --confidence 0.25.",
            )

    def resolve_defaults(self, task: Task) -> tuple[float, float]:
        """Return `max_drop` and `confidence`, with the defaults of `task` for those that are None."""
        max_drop = get_default_max_drop(task) if self.max_drop is None else self.max_drop
        return max_drop, resolve_confidence_threshold(task, self.confidence)

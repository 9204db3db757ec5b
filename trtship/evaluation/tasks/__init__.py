"""The task-specific parts of evaluation. Each task has one module and one entry in `TASK_EVALUATORS`."""

from trtship.bundle import ModelSpec, Task
from trtship.evaluation.tasks.classification import ClassificationEvaluator
from trtship.evaluation.tasks.detection import DetectionEvaluator
from trtship.evaluation.tasks.interface import Estimator, ResultMatcher, TaskEvaluator
from trtship.evaluation.tasks.multi_label import MultiLabelEvaluator
from trtship.evaluation.tasks.raw import RawEvaluator
from trtship.runtime.results import Result

TASK_EVALUATORS: dict[Task, TaskEvaluator] = {
    Task.CLASSIFY: ClassificationEvaluator(),
    Task.MULTI_LABEL: MultiLabelEvaluator(),
    Task.DETECT: DetectionEvaluator(),
    Task.RAW: RawEvaluator(),
}


def get_metric_name(task: Task) -> str:
    return TASK_EVALUATORS[task].metric_name


def get_default_max_drop(task: Task) -> float:
    """Return the default accuracy budget, in points of the task's metric."""
    return TASK_EVALUATORS[task].default_max_drop


def resolve_confidence_threshold(task: Task, confidence: float | None) -> float:
    """Return `confidence`, or the task's default threshold if it is None."""
    return confidence or TASK_EVALUATORS[task].default_confidence


def create_estimator(spec: ModelSpec) -> Estimator:
    """Return the label-free estimator of the accuracy drop for the model's task."""
    return TASK_EVALUATORS[spec.task].create_estimator(spec)


def find_matcher(result: Result) -> ResultMatcher:
    """Return the matcher for the type of `result`. Raises TypeError if that type has no scores."""
    for evaluator in TASK_EVALUATORS.values():
        if evaluator.matcher and evaluator.matcher.supports_result(result):
            return evaluator.matcher
    raise TypeError(f"Results of type {type(result).__name__} have no scores to compare.")

"""The task-specific parts of training. Each task has one module and one entry in `_TRAINING_TASKS`."""

from trtship.bundle import Task
from trtship.training.tasks.base import TrainingTask
from trtship.training.tasks.classification import ClassificationTrainingTask
from trtship.training.tasks.detection import DetectionTrainingTask

_TRAINING_TASKS: dict[Task, TrainingTask] = {
    Task.CLASSIFY: ClassificationTrainingTask(),
    Task.DETECT: DetectionTrainingTask(),
}


def get_training_task(task: Task) -> TrainingTask:
    return _TRAINING_TASKS[task]

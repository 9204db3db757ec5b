"""Reading a labelled dataset in any format that a task supports."""

from pathlib import Path

from trtship.bundle import ModelSpec, Task
from trtship.errors import DatasetError
from trtship.evaluation.datasets import Dataset, Split
from trtship.evaluation.datasets.classes import map_to_model_labels
from trtship.evaluation.tasks import TASK_EVALUATORS


def read_dataset(path: Path, spec: ModelSpec) -> Dataset:
    """Read the held-out split, or the whole dataset if it has no splits, with the model's class ids."""
    dataset = read_task_dataset(path, spec.task, Split.HELD_OUT)
    return map_to_model_labels(dataset, spec.labels, path, spec.synsets)


def read_task_dataset(path: Path, task: Task, split: Split) -> Dataset:
    """Read `split` in any format that `task` supports, with the dataset's class ids. Raises DatasetError."""
    if not path.exists():
        raise DatasetError(f"The dataset {path} does not exist.", remedy="Check the path.")
    return TASK_EVALUATORS[task].read_dataset(path, split)

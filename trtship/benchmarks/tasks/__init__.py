"""The task-specific parts of a benchmark. Each task has one module, and one entry in `TASKS`."""

from typing import Any

from trtship.benchmarks.tasks.base import BenchmarkTask
from trtship.benchmarks.tasks.classification import ClassificationBenchmarkTask
from trtship.benchmarks.tasks.detection import DetectionBenchmarkTask
from trtship.benchmarks.tasks.multi_label import MultiLabelBenchmarkTask
from trtship.benchmarks.tasks.raw import RawBenchmarkTask
from trtship.bundle import Task

TASKS: dict[Task, BenchmarkTask[Any]] = {
    Task.CLASSIFY: ClassificationBenchmarkTask(),
    Task.MULTI_LABEL: MultiLabelBenchmarkTask(),
    Task.DETECT: DetectionBenchmarkTask(),
    Task.RAW: RawBenchmarkTask(),
}

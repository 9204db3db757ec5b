"""The exporter of each task."""

from trtship.bundle import Task
from trtship.export.tasks.base import TaskExporter
from trtship.export.tasks.classification import ClassificationExporter
from trtship.export.tasks.detection import DetectionExporter
from trtship.export.tasks.multi_label import MultiLabelExporter
from trtship.export.tasks.raw import RawExporter

TASK_EXPORTERS: dict[Task, TaskExporter] = {
    Task.CLASSIFY: ClassificationExporter(),
    Task.MULTI_LABEL: MultiLabelExporter(),
    Task.DETECT: DetectionExporter(),
    Task.RAW: RawExporter(),
}

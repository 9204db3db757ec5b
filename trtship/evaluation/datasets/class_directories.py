"""Reads a classification dataset with one directory per class, the layout of torchvision's ImageFolder."""

from pathlib import Path

from trtship.batch.directories import walk_images
from trtship.bundle import Task
from trtship.errors import DatasetError
from trtship.evaluation.datasets.files import Split, list_subdirectories
from trtship.evaluation.datasets.labelled import Dataset, GroundTruth


def read_dataset(path: Path, split: Split) -> Dataset:
    """Read the class directories in `path`, or in its subdirectory for `split`."""
    root = split.select_path(filter(list_subdirectories, list_subdirectories(path))) or path
    class_names: dict[int, str] = {}
    images: list[Path] = []
    ground_truths: list[GroundTruth] = []
    for directory in list_subdirectories(root):
        if class_images := list(walk_images(directory)):
            class_id = len(class_names)
            class_names[class_id] = directory.name
            images += class_images
            ground_truths += [GroundTruth.from_class_ids([class_id])] * len(class_images)
    if not images:
        raise DatasetError(
            f"{root} contains no class directories with images.",
            remedy="Arrange a classification dataset as CLASS/IMAGE.jpg.",
        )
    return Dataset(Task.CLASSIFY, images, ground_truths, class_names, has_class_directories=True)

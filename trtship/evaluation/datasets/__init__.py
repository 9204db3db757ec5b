"""Readers of labelled datasets. Each box format has one module and one entry in `_BOX_FORMATS`."""

from pathlib import Path

from trtship.evaluation.datasets import coco, voc, yolo
from trtship.evaluation.datasets.files import Split
from trtship.evaluation.datasets.labelled import Box, Dataset, GroundTruth

__all__ = ["Box", "Dataset", "GroundTruth", "Split", "read_box_dataset"]

# In order of preference. YOLO text is last, since it may have no class names.
_BOX_FORMATS = (coco, voc, yolo)


def read_box_dataset(path: Path, split: Split) -> Dataset | None:
    """Read a detection dataset with its own class ids. Returns None if `path` matches none of the formats."""
    return next((reader.read_dataset(path, split) for reader in _BOX_FORMATS if reader.can_read(path, split)), None)

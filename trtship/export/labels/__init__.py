"""Class labels, and reading them from a sequence, a mapping or a file."""

from trtship.export.labels.class_labels import ClassLabels
from trtship.export.labels.reading import LabelSource, read_labels

__all__ = ["ClassLabels", "LabelSource", "read_labels"]

"""The class names of a model, in the order of its outputs."""

from dataclasses import dataclass
from typing import Self

from trtship.errors import ExportError

FORMAT_REMEDY = "Pass --labels a UTF-8 text file with one class name per line, in the model's class order."


@dataclass(frozen=True)
class ClassLabels:
    names: tuple[str, ...]
    synsets: tuple[str, ...] = ()  # one WordNet id per name, or empty

    @classmethod
    def from_class_count(cls, class_count: int) -> Self:
        """Name each class by its index."""
        return cls(tuple(map(str, range(class_count))))

    def check_count(self, class_count: int) -> None:
        """Raise ExportError unless there are `class_count` names."""
        if len(self.names) != class_count:
            raise ExportError(
                f"Got {len(self.names)} labels, but the model has {class_count} classes.", remedy=FORMAT_REMEDY
            )

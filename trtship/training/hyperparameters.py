"""The training hyperparameters, with their defaults and the search range of each for `--evolve`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from trtship.bundle import Task
from trtship.errors import OptionError


@dataclass(frozen=True)
class SearchRange:
    low: float
    high: float
    max_value: float  # the upper limit for `--set`, which may exceed `high`
    task: Task | None  # None if the hyperparameter applies to every task


def _define_field(default: float, low: float, high: float, task: Task | None = None, max_value: float = 1) -> Any:
    return field(default=default, metadata={"search_range": SearchRange(low, high, max_value, task)})


@dataclass(frozen=True)
class Hyperparameters:
    """An augmentation's value is its probability, or its maximum magnitude in either direction.

    The field names are the names that `--set` takes. docs/training.md describes each.
    """

    learning_rate: float = _define_field(1e-4, 0, 0)  # its search range is relative to the run's default
    new_layer_boost: float = _define_field(10, 1, 30, max_value=1000)
    final_rate: float = _define_field(0.02, 0.005, 0.3)
    warmup: float = _define_field(0.05, 0, 0.2)
    momentum: float = _define_field(0.9, 0.8, 0.97, max_value=0.999)
    weight_decay: float = _define_field(5e-4, 1e-5, 5e-2)
    label_smoothing: float = _define_field(0, 0, 0.15)

    box_gain: float = _define_field(1, 0.4, 4, Task.DETECT, 1000)
    # Ten times YOLOv5's relative weight. With less, a randomly initialized neck is slow to learn objectness.
    objectness_gain: float = _define_field(200, 20, 600, Task.DETECT, 1000)
    class_gain: float = _define_field(0.5, 0.1, 4, Task.DETECT, 1000)
    objectness_positives: float = _define_field(1, 0.5, 2, Task.DETECT, 1000)
    class_positives: float = _define_field(1, 0.5, 2, Task.DETECT, 1000)
    anchor_ratio: float = _define_field(4, 2, 4, Task.DETECT, 4)

    hue: float = _define_field(0.015, 0, 0.06, max_value=0.5)
    saturation: float = _define_field(0.4, 0, 0.8)
    brightness: float = _define_field(0.3, 0, 0.6, Task.DETECT)
    contrast: float = _define_field(0.3, 0, 0.6, Task.DETECT)
    motion_blur: float = _define_field(0.1, 0, 0.4, Task.DETECT)
    flip: float = _define_field(0.5, 0, 0.5)
    rotation: float = _define_field(0, 0, 20, max_value=180)
    crop: float = _define_field(0.6, 0.2, 0.9, Task.CLASSIFY, 0.99)
    mosaic: float = _define_field(0.5, 0, 1, Task.DETECT)
    scale: float = _define_field(0.4, 0, 0.7, Task.DETECT, 0.9)
    translation: float = _define_field(0.1, 0, 0.3, Task.DETECT, 0.5)
    shear: float = _define_field(0, 0, 8, Task.DETECT, 30)
    perspective: float = _define_field(0.1, 0, 0.25, Task.DETECT, 0.3)

    def with_overrides(self, overrides: Mapping[str, float], task: Task) -> Self:
        """Return a copy with `overrides` applied. Raises OptionError for a name or value that is invalid for `task`."""
        search_space = get_search_space(task)
        for name, value in overrides.items():
            if name not in search_space:
                raise OptionError(
                    f"The {task} task has no hyperparameter {name!r}.", remedy=f"Use one of: {', '.join(search_space)}."
                )
            if not (math.isfinite(value) and 0 <= value <= search_space[name].max_value):
                raise OptionError(f"{name} must be from 0 to {search_space[name].max_value:g}, got {value:g}.")
        return replace(self, **overrides)

    def to_dict(self, task: Task) -> dict[str, float]:
        """Return the hyperparameters that apply to `task`."""
        return {name: getattr(self, name) for name in get_search_space(task)}


def get_search_space(task: Task) -> dict[str, SearchRange]:
    """Return the search range of each hyperparameter that applies to `task`."""
    ranges = {definition.name: definition.metadata["search_range"] for definition in fields(Hyperparameters)}
    return {name: search_range for name, search_range in ranges.items() if search_range.task in (None, task)}

"""The options of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from trtship.errors import OptionError
from trtship.types import StrPath

_RANGES = {"epochs": (1, 100_000), "batch": (2, 4096), "folds": (2, 100), "evolve": (1, 100_000), "seed": (0, 2**32)}


class Optimizer(StrEnum):
    ADAM = "adam"
    SGD = "sgd"


@dataclass(frozen=True)
class TrainOptions:
    """The keyword arguments of `trtship.train`, which documents them. None selects the default."""

    epochs: int | None = None
    size: int | None = None
    batch: int | None = None
    optimizer: str = Optimizer.ADAM
    weights: StrPath | None = None
    pretrained: bool = True
    hyperparameters: Mapping[str, float] = field(default_factory=dict)
    folds: int | None = None
    evolve: int | None = None
    seed: int = 0
    device: str = "auto"
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name, (minimum, maximum) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise OptionError(f"--{name} must be from {minimum} to {maximum}, got {value}.")
        if self.folds and self.evolve:
            raise OptionError(
                "--evolve uses a single split, so it cannot be combined with --folds.",
                remedy="Run --evolve first, then --folds with the best hyperparameters.",
            )
        if self.weights is not None and not self.pretrained:
            raise OptionError("--weights cannot be combined with --no-pretrained.", remedy="Omit one of them.")

"""The exception hierarchy, and functions that format error messages."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Any

_MAX_SUMMARY_LENGTH = 400


class TrtshipError(Exception):
    """The base class of the errors that a user can fix.

    Attributes:
        reason: What failed, with the parameter and the value.
        remedy: How to fix it. `str(error)` is `reason` followed by `remedy`.
    """

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(reason)
        self.reason, self.remedy = reason, remedy

    def __str__(self) -> str:
        return f"{self.reason} {self.remedy}".rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        # The default implementation calls `cls(*self.args)`, which fails for subclasses with other parameters.
        return _allocate_error, (type(self), self.args), vars(self)


def _allocate_error(error_type: type[TrtshipError], args: tuple[Any, ...]) -> TrtshipError:
    return error_type.__new__(error_type, *args)


class OptionError(TrtshipError, ValueError):
    """An option has an invalid value, or conflicts with another option."""


class BundleError(TrtshipError):
    """A bundle is missing, is corrupt or cannot be written."""


class ExportError(TrtshipError):
    """A model cannot be loaded or exported to ONNX."""


class ParityError(ExportError):
    """An exported graph's outputs differ from the PyTorch model's by more than the tolerance."""


class CalibrationError(TrtshipError):
    """Calibration did not produce a usable INT8 model."""


class BudgetError(CalibrationError):
    """An accuracy check did not meet an explicit `max_drop`.

    The bundle was written, and each backend defaults to a precision that passed its check.
    """


class RegressionError(TrtshipError):
    """A benchmark regressed in latency, memory or accuracy relative to its baseline."""


class BuildError(TrtshipError):
    """TensorRT cannot build an engine."""


class IncompleteBuildError(BuildError):
    """An engine failed to build or to verify. The rest of the bundle was written."""


class TrainingError(TrtshipError):
    """A model cannot be trained."""


class DivergedError(TrainingError):
    """The training loss or the model's output is NaN or infinite."""

    def __init__(self, learning_rate: float) -> None:
        super().__init__(
            f"Training diverged at learning_rate={learning_rate:g}: the loss or the output is NaN or infinite.",
            remedy=f"Restart with a lower learning rate: --set learning_rate={learning_rate / 4:.2g} --overwrite",
        )


class DatasetError(TrtshipError):
    """An image directory or a labelled dataset cannot be read."""


class BackendError(TrtshipError):
    """An inference backend or the CUDA driver failed."""


class UnavailableError(BackendError):
    """A package, a device or an engine that the request needs is not available on this machine."""


class NonFiniteError(BackendError):
    """The network's output for one image contains NaN or infinity."""

    kind = "not_finite"

    def __init__(self) -> None:
        super().__init__(
            "The network's output for this image contains NaN or infinity.",
            remedy="If precision=fp32 succeeds, FP16 overflowed: convert again with similar images in --calibration.",
        )


class ImageError(TrtshipError):
    """One input cannot be read or decoded as an image.

    Attributes:
        kind: A stable error code, such as `not_an_image`, `truncated` or `unreadable`.
        message: The cause and the remedy. It equals `str(error)`.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.args = (kind, message)
        self.kind, self.message = kind, message


def parse_choice[Member: StrEnum](enum_type: type[Member], value: str) -> Member:
    """Return the member of `enum_type` whose value is `value`, ignoring case.

    Raises OptionError, which lists the valid values and names the option after the class: `DeviceKind` is
    "device kind".
    """
    try:
        return enum_type(str(value).lower())
    except ValueError:
        option_name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", " ", enum_type.__name__).lower()
        raise OptionError(f"Unknown {option_name} {value!r}.", remedy=f"Use one of: {', '.join(enum_type)}.") from None


def format_truncated_list(items: Iterable[object], max_count: int = 3) -> str:
    """Join the first `max_count` items and count the rest, as in "a, b, c and 2 more"."""
    names = list(map(str, items))
    return ", ".join(names[:max_count]) + (f" and {len(names) - max_count} more" if len(names) > max_count else "")


def summarize_exception(error: BaseException) -> str:
    """Return the first line of the message without its final period, or the type name if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0].strip()[:_MAX_SUMMARY_LENGTH].rstrip(".") if lines else type(error).__name__

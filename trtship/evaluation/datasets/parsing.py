"""Decodes the text and the numbers of annotation files, and collects the errors in them."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import charset_normalizer

from trtship.errors import DatasetError, ImageError

_MAX_FILE_BYTES = 1 << 30  # COCO's training annotations are 450 MiB
_MAX_LISTED_ERRORS = 100
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def read_text(path: Path) -> str:
    """Read a text file in any of `_ENCODINGS`. Raises ValueError if it is larger than `_MAX_FILE_BYTES`."""
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"the file is larger than {_MAX_FILE_BYTES >> 30} GiB. Use a subset of the dataset.")
    return str(charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=math.inf).best())


def read_lines(path: Path) -> list[str]:
    """Return the lines that are not blank, without surrounding whitespace."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def parse_number(text: str, field: str) -> float:
    """Parse a finite number, or raise a ValueError that names `field`.

    A comma is a decimal separator, unless it could also be a thousands separator, which is an error.
    """
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text.strip()):
        raise ValueError(f"{field} has the ambiguous value {text.strip()!r}. Use a decimal point, or remove the comma.")
    try:
        value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{field} must be a finite number, got {text.strip()[:40]!r}.")
    return value


class AnnotationErrors:
    """Collects the errors in a dataset's annotations, so that one message can list all of them."""

    def __init__(self) -> None:
        self._messages: list[str] = []

    @contextmanager
    def collect_errors(self, location: object) -> Iterator[None]:
        """Suppress a parsing or I/O error in the block, and record it with `location`, such as a file and a line."""
        try:
            yield
        except (ValueError, OSError, ImageError) as error:
            self._messages.append(f"{location}: {getattr(error, 'strerror', None) or error}")

    def raise_if_any(self, dataset_path: Path) -> None:
        """Raise a DatasetError with one line per error, if any was recorded."""
        if count := len(self._messages):
            heading = (
                f"{dataset_path} has {count} annotation error{'s' * (count > 1)}. Fix or remove these annotations:"
            )
            overflow = [f"and {count - _MAX_LISTED_ERRORS} more"] if count > _MAX_LISTED_ERRORS else []
            raise DatasetError("\n  ".join([heading, *self._messages[:_MAX_LISTED_ERRORS], *overflow]))

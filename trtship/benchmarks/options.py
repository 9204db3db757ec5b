"""Validating the options of `bench` before any measurement starts."""

import math
from collections.abc import Sequence
from pathlib import Path

from trtship.bundle.atomic import check_writable
from trtship.errors import OptionError
from trtship.extras import import_optional
from trtship.types import StrPath

_MAX_BATCH_SIZE = 256
_MAX_SECONDS = 3600
_MAX_TOLERANCE = 2  # a larger value is probably a percentage, and would hide every regression


def validate_timing_options(batch_sizes: Sequence[int], seconds: float) -> None:
    for batch_size in batch_sizes:
        if not 1 <= batch_size <= _MAX_BATCH_SIZE:
            raise OptionError(
                f"Batch sizes must be from 1 to {_MAX_BATCH_SIZE}, got {batch_size}.", remedy="Pass --batch-size 8."
            )
    if not 0 < seconds <= _MAX_SECONDS:
        raise OptionError(
            f"seconds must be greater than 0 and at most {_MAX_SECONDS}, got {seconds:g}.", remedy="Pass --seconds 3."
        )


def validate_baseline_options(baseline: StrPath | None, tolerance: float, max_drop: float | None) -> None:
    if not (0 <= tolerance <= _MAX_TOLERANCE or tolerance == math.inf):
        raise OptionError(
            f"tolerance must be a fraction from 0 to {_MAX_TOLERANCE}, or inf, got {tolerance:g}.",
            remedy="Pass --tolerance 0.25 to allow an increase of 25%.",
        )
    if max_drop is not None and baseline is None:
        raise OptionError(
            f"max_drop={max_drop:g} requires a baseline to compare with.",
            remedy="Pass --baseline FILE.json, or remove --max-drop.",
        )
    if max_drop is not None and not 0 <= max_drop <= 100:
        raise OptionError(f"max_drop must be from 0 to 100 points, got {max_drop:g}.", remedy="Pass --max-drop 0.5.")


def validate_report_path(path: Path) -> None:
    """Raise unless `path` is a writable HTML file and Matplotlib is installed."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"report must end in .html or .htm, got {path}.", remedy="Pass --report report.html.")
    check_writable(path)
    import_optional("matplotlib")

"""Terminal output. Results go to standard output; logs and progress bars go to standard error."""

import json
import logging
import sys
from contextlib import AbstractContextManager, nullcontext

from trtship.progress import show_progress

_package_logger = logging.getLogger("trtship")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because rich replaces it while a progress bar is displayed."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(prefix + self.format(record), file=sys.stderr)


def configure_logging() -> None:
    """Send the package's log records to standard error only."""
    _package_logger.handlers = [_StderrHandler()]
    _package_logger.propagate = False


def set_verbosity(verbose: bool) -> None:
    _package_logger.setLevel(logging.DEBUG if verbose else logging.INFO)


def show_progress_bars(*, enabled: bool = True) -> AbstractContextManager[None]:
    """Return a context in which progress bars are displayed, if `enabled` and standard error is a terminal."""
    if not (enabled and sys.stderr.isatty()):
        return nullcontext()
    # Importing rich takes tens of milliseconds, which a command in a pipeline does not need to spend.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    completed_column = TaskProgressColumn(text_format_no_percentage="{task.completed:,.0f}")
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), completed_column, TimeElapsedColumn())
    return show_progress(Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False))


def print_json(content: object) -> None:
    print(json.dumps(content, indent=1), flush=True)

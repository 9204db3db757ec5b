"""Progress reporting for long operations. Nothing is displayed outside a `show_progress` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


_active_progress: ContextVar["Progress | None"] = ContextVar("active_progress", default=None)


@contextmanager
def show_progress(progress: "Progress") -> Iterator[None]:
    """Start `progress`, and add the block's progress bars to it."""
    token = _active_progress.set(progress)
    try:
        with progress:
            yield
    finally:
        _active_progress.reset(token)


@contextmanager
def track_step(description: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """Display a progress bar during the block. Yields a function that takes the keywords of `Progress.update`."""
    progress = _active_progress.get()
    if progress is None:
        yield lambda **_: None
        return
    task_id = progress.add_task(description, total=total)
    try:
        yield lambda **fields: progress.update(task_id, **fields)
    finally:
        progress.remove_task(task_id)


def track_iteration[Item](items: Iterable[Item], description: str, total: int | None) -> Iterator[Item]:
    """Yield `items`, and advance a progress bar after each one."""
    with track_step(description, total) as update_progress:
        for item in items:
            yield item
            update_progress(advance=1)

"""The directory that stores a training run's state, and the checks that protect it from being overwritten."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trtship.bundle.atomic import lock_directory, write_file
from trtship.errors import TrainingError

_SETTINGS_FILE = "settings.json"
_OVERWRITE_REMEDY = "Pass another checkpoint path with -o, or add --overwrite to replace it."


@contextmanager
def open_run_directory(checkpoint_path: Path, settings: dict[str, object], overwrite: bool) -> Iterator[Path]:
    """Create and lock `<checkpoint_path>.run`, and yield its path. A run with equal `settings` is left to be resumed.

    Raises TrainingError if the directory is locked or is not a training run. Unless `overwrite` is set, it also raises
    if the run has different settings, or if the checkpoint exists without a run.
    """
    run_directory = checkpoint_path.with_name(f"{checkpoint_path.name}.run")
    settings_path = run_directory / _SETTINGS_FILE
    if not settings_path.exists():
        if checkpoint_path.exists() and not overwrite:
            raise TrainingError(f"{checkpoint_path} already exists.", remedy=_OVERWRITE_REMEDY)
        if run_directory.exists() and any(not path.name.endswith(".partial") for path in run_directory.iterdir()):
            raise TrainingError(
                f"{run_directory} exists and is not a trtship run directory.",
                remedy="Move it, or pass another checkpoint path with -o.",
            )
    run_directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(run_directory, wait=False))
        except BlockingIOError:
            raise TrainingError(
                f"Another process is training {checkpoint_path}.", remedy="Wait for it to finish, or stop it."
            ) from None
        saved_settings = json.loads(settings_path.read_text()) if settings_path.exists() else settings
        if changed_keys := [key for key, value in settings.items() if saved_settings.get(key) != value]:
            if not overwrite:
                changes = ", ".join(f"{key} was {saved_settings.get(key)}" for key in changed_keys[:4])
                raise TrainingError(
                    f"{run_directory} contains a run with different settings: {changes}.", remedy=_OVERWRITE_REMEDY
                )
            _delete_run_state(run_directory)
        write_file(settings_path, json.dumps(settings, indent=1).encode())
        yield run_directory


def _delete_run_state(run_directory: Path) -> None:
    for pattern in ("fold[0-9]*/", "trial[0-9]*/"):
        for directory in run_directory.glob(pattern):
            shutil.rmtree(directory)
    for path in run_directory.glob("evolution.db*"):
        path.unlink()

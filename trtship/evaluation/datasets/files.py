"""Locates the splits, directories and files of a dataset. Names are matched case-insensitively."""

import os
import re
from collections.abc import Callable, Iterable
from enum import Enum
from pathlib import Path

from trtship.batch.directories import is_hidden


class Split(Enum):
    """A split of a dataset. The value lists its conventional names in order of preference."""

    HELD_OUT = ("val", "valid", "validation", "test")
    TRAINING = ("train", "training")

    def select_path(
        self, paths: Iterable[Path], get_name: Callable[[Path], str] = lambda path: path.name
    ) -> Path | None:
        """Return the path that is named for this split, or None. A year may follow the name, as in val2017."""
        paths_by_name = {re.sub(r"[_-]?\d{4}$", "", get_name(path).lower()): path for path in paths}
        return next((paths_by_name[name] for name in self.value if name in paths_by_name), None)


def list_entries(directory: Path) -> list[Path]:
    """Return the sorted entries that are not hidden, or none if `directory` is not a directory."""
    return _scan_directory(directory, lambda _: True)


def list_subdirectories(directory: Path) -> list[Path]:
    return _scan_directory(directory, os.DirEntry.is_dir)


def find_entry(directory: Path, *names: str) -> Path | None:
    """Return the entry of `directory` for the first of the lowercase `names` that exists, or None."""
    paths = _scan_directory(directory, lambda entry: entry.name.lower() in names)
    paths_by_name = {path.name.lower(): path for path in paths}
    return next((paths_by_name[name] for name in names if name in paths_by_name), None)


def find_split_directory(directory: Path, split: Split) -> Path:
    """Return the subdirectory for `split`, or `directory` itself if it has none."""
    return split.select_path(list_subdirectories(directory)) or directory


def _scan_directory(directory: Path, predicate: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    """Format detection scans a directory many times, so entries are filtered before the costly conversion to Path."""
    if not directory.is_dir():
        return []
    with os.scandir(directory) as entries:
        names = sorted(entry.name for entry in entries if predicate(entry) and not is_hidden(entry.name))
    return [directory / name for name in names]

"""Atomic replacement of files and directories, so that a reader never observes a partial write."""

import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def _generate_sibling_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{suffix}")


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds. A pipe or a device is written directly."""
    if path.exists() and not path.is_file():
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _generate_sibling_path(path, "partial")
    try:
        with temporary_path.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Create the parent directory of `path`, and raise OSError if a file cannot be written there.

    Call this before a long computation whose result is written to `path`.
    """
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    path.resolve().parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() or not path.exists():
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(content)


@contextmanager
def lock_directory(directory: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive `flock` on `directory`. With `wait=False`, raises BlockingIOError if it is already locked."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def create_staging_directory(destination: Path) -> Iterator[Path]:
    """Yield an empty, locked sibling directory of `destination`, and remove it on exit.

    Unlocked staging directories of the same `destination` belong to killed processes, and are removed first.
    """
    destination.parent.mkdir(parents=True, exist_ok=True)
    for stale_directory in destination.parent.glob(f".{glob.escape(destination.name)}.????????.staging"):
        with suppress(OSError), lock_directory(stale_directory, wait=False):
            shutil.rmtree(stale_directory)
    staging_directory = _generate_sibling_path(destination, "staging")
    staging_directory.mkdir()
    try:
        with lock_directory(staging_directory):
            yield staging_directory
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def replace_directory(staging_directory: Path, destination: Path) -> None:
    """Move `staging_directory` to `destination`. An existing `destination` is moved to `staging_directory`."""
    if not destination.exists():
        staging_directory.rename(destination)
        return
    shutil.copymode(destination, staging_directory)
    if _exchange_paths(staging_directory, destination):
        return
    backup_directory = _generate_sibling_path(destination, "previous")
    destination.rename(backup_directory)
    try:
        staging_directory.rename(destination)
    except BaseException:
        backup_directory.rename(destination)
        raise
    backup_directory.rename(staging_directory)


def _exchange_paths(first_path: Path, second_path: Path) -> bool:
    """Swap two paths with `renameat2(RENAME_EXCHANGE)`. Returns False if that is unsupported, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, bytes(first_path), _AT_FDCWD, bytes(second_path), _RENAME_EXCHANGE) == 0:
        return True
    error_code = ctypes.get_errno()
    if error_code in (errno.EINVAL, errno.ENOSYS):
        return False
    raise OSError(error_code, os.strerror(error_code), str(second_path))

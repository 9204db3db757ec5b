"""An on-disk cache for compiled kernels, timings and verification results. Every entry can be recomputed."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Self

from trtship.bundle.atomic import write_file

_MAX_CACHE_BYTES = 1 << 30
_DIGEST_LENGTH = 32


def get_cache_home() -> str:
    """$XDG_CACHE_HOME, or ~/.cache if that is unset."""
    # Path.expanduser raises if the user has no home directory.
    return os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111


class CacheFile:
    """One cache entry. Its content is prefixed with its SHA-256, since a native library may crash on corrupt data."""

    def __init__(self, filename: str) -> None:
        self.path = Path(get_cache_home(), "trtship", filename)

    @classmethod
    def from_key(cls, key: bytes, suffix: str) -> Self:
        """The entry that is named after the hash of `key`, which must cover everything that the content depends on."""
        return cls(hashlib.sha256(key).hexdigest()[:24] + suffix)

    def read(self) -> bytes:
        """The content, or b"" if the entry is missing, unreadable or corrupt."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            return b""
        content = stored[_DIGEST_LENGTH:]
        return content if hashlib.sha256(content).digest() == stored[:_DIGEST_LENGTH] else b""

    def write(self, content: bytes) -> None:
        """Store `content` atomically. OSError is ignored, since the file system may be read-only."""
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.parent.chmod(0o700)  # compiled models contain the weights, which may be confidential
            write_file(self.path, hashlib.sha256(content).digest() + content)
            _evict_oldest_entries(self.path.parent)


def _evict_oldest_entries(directory: Path) -> None:
    stats, total_bytes = {path: path.stat() for path in directory.iterdir() if path.is_file()}, 0
    for path in sorted(stats, key=lambda path: -stats[path].st_mtime):
        total_bytes += stats[path].st_size
        if total_bytes > _MAX_CACHE_BYTES:
            path.unlink()

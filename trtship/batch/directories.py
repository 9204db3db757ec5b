"""Finds the image files in a directory tree."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from trtship.errors import DatasetError

# HEIC is listed even without the heic extra, so that such a file is reported as unsupported instead of being skipped.
_IMAGE_SUFFIXES = frozenset(
    ".avif .bmp .gif .heic .heif .ico .jfif .jp2 .jpe .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split()  # noqa: SIM905
)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def has_image_suffix(name: str) -> bool:
    return Path(name).suffix.lower() in _IMAGE_SUFFIXES


def _raise_dataset_error(error: OSError) -> None:
    raise DatasetError(f"Cannot read the directory {error.filename}: {error.strerror}.", remedy="Check the path.")


def walk_files(directory: Path, on_error: Callable[[OSError], None] = _raise_dataset_error) -> Iterator[Path]:
    """Yield the non-hidden files below `directory` in sorted order, following symbolic links.

    `on_error` is called for each directory that cannot be listed. The default raises DatasetError.
    """
    visited_paths: set[Path] = set()
    for parent, subdirectory_names, filenames in os.walk(directory, onerror=on_error, followlinks=True):
        if (resolved_path := Path(parent).resolve()) in visited_paths:  # symbolic links can form a cycle
            subdirectory_names.clear()
            continue
        visited_paths.add(resolved_path)
        subdirectory_names[:] = sorted(name for name in subdirectory_names if not is_hidden(name))
        for filename in sorted(filenames):
            if not is_hidden(filename):
                yield Path(parent, filename)


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield the files below `directory` that have an image suffix, sorted, except hidden files such as `._a.jpg`."""
    return (path for path in walk_files(directory) if has_image_suffix(path.name))


def list_images(directory: Path) -> list[Path]:
    """Return the sorted image files below `directory`. Raises DatasetError if there are none."""
    image_paths = list(walk_images(directory))
    if not image_paths:
        raise DatasetError(f"{directory} contains no images.", remedy="Pass a directory of JPEG, PNG or WebP files.")
    return image_paths


def expand_directories(paths: Iterable[Path]) -> list[Path]:
    """Replace each directory in `paths` with the images below it. Other paths are unchanged."""
    return [image_path for path in paths for image_path in (list_images(path) if path.is_dir() else [path])]

"""Lazily expands files, directories, archives and standard input into a sequence of images."""

import io
import itertools
import os
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from trtship.batch.archives import ARCHIVE_SIGNATURE_BYTES, is_archive, read_image_members
from trtship.batch.directories import has_image_suffix, walk_files
from trtship.errors import ImageError, OptionError
from trtship.runtime.imaging.formats import MAX_BYTES, SIGNATURE_BYTES, create_unreadable_error, detect_format
from trtship.runtime.model import Model, OptionOverrides
from trtship.runtime.results import Failure, Result
from trtship.types import StrPath

STANDARD_INPUT = "-"
_MAX_LINE_BYTES = 1 << 16


@dataclass(eq=False)
class BatchInput:
    """One input of a batch job, which produces one output row."""

    source: str
    image: Path | bytes | ImageError
    identity: str = field(init=False)  # changes when the image does; computed before the file is read

    def __post_init__(self) -> None:
        version: object = zlib.crc32(self.image) if isinstance(self.image, bytes) else None
        if isinstance(self.image, Path):
            with suppress(OSError):
                stat_result = self.image.stat()
                version = (stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns)
        self.identity = ascii((self.source, version))


@dataclass(eq=False)
class ArchiveInput:
    """An archive file, which is opened only when it is iterated."""

    path: Path
    skip_count: int = 0  # the number of leading inputs to skip
    read_count: int = 0  # the number of inputs yielded so far

    def __iter__(self) -> Iterator[BatchInput]:
        try:
            with self.path.open("rb") as file:
                for batch_input in itertools.islice(_read_archive_inputs(str(self.path), file), self.skip_count, None):
                    self.read_count += 1
                    yield batch_input
        except OSError as error:
            self.read_count += 1
            yield _create_unreadable_input(self.path, error)


DiscoveredInput = BatchInput | ArchiveInput


def predict_files(
    model: Model, inputs: StrPath | Iterable[StrPath], **options: Unpack[OptionOverrides]
) -> Iterator[tuple[str, Result | Failure]]:
    """Run `model` on every image in files, directories and archives, lazily and in input order.

    Args:
        model: A model from `trtship.load`.
        inputs: One path or an iterable of paths: image files, directories (searched recursively), and tar, zip or
            WARC archives. "-" reads an image, an archive or a list of paths from standard input.
        **options: Overrides of the model's `confidence`, `iou`, `max_detections`, `multi_label` and `top_k`.

    Yields:
        A (source, result) pair for each image. `source` is the file's path, or "archive!member" for an archive
        member. `result` is a `Failure` if the input cannot be read or decoded, or the network's output is not finite.

    Raises:
        OptionError: If an option has an invalid value.
    """
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    predictions = predict_inputs(model, read_inputs(paths), **options)
    return ((batch_input.source, result) for batch_input, result in predictions)


def predict_inputs(
    model: Model, inputs: Iterable[BatchInput], **options: Unpack[OptionOverrides]
) -> Iterator[tuple[BatchInput, Result | Failure]]:
    """Stream `inputs` through `model`, and yield each with its result, in order."""
    in_flight = deque[BatchInput]()

    def generate_images() -> Iterator[Path | bytes | ImageError]:
        for batch_input in inputs:
            in_flight.append(batch_input)
            yield batch_input.image

    for result in model.stream(generate_images(), **options):
        yield in_flight.popleft(), result


def read_inputs(paths: Iterable[StrPath]) -> Iterator[BatchInput]:
    """Yield one input for each image in `paths`, including archive members."""
    return expand_archives(discover_inputs(paths))


def expand_archives(inputs: Iterable[DiscoveredInput]) -> Iterator[BatchInput]:
    """Replace each `ArchiveInput` with its members."""
    for discovered in inputs:
        yield from discovered if isinstance(discovered, ArchiveInput) else [discovered]


def discover_inputs(paths: Iterable[StrPath]) -> Iterator[DiscoveredInput]:
    """Yield the images and archives in `paths`. An unreadable path yields an input whose `image` is an ImageError."""
    for path in paths:
        yield from _read_standard_input() if path == STANDARD_INPUT else _discover_path_inputs(Path(path))


def list_inputs(paths: Iterable[StrPath]) -> list[DiscoveredInput]:
    """List the inputs eagerly, so that a retried Ray task produces the same rows even if a directory has changed.

    Raises OptionError for a pipe, which cannot be read again.
    """
    inputs = []
    for discovered in discover_inputs(paths):
        if isinstance(discovered, BatchInput) and isinstance(discovered.image, bytes):
            raise OptionError(
                f"The input {discovered.source} is a pipe, but Ray may need to read an input twice.",
                remedy="Save it to a file.",
            )
        inputs.append(discovered)
    return inputs


def discover_directory_images(directory: Path) -> Iterator[BatchInput]:
    """Yield the files below `directory` that have an image's suffix or signature. Archives in it are not opened."""
    errors = deque[OSError]()

    def drain_errors() -> Iterator[BatchInput]:
        while errors:
            error = errors.popleft()
            yield _create_unreadable_input(error.filename, error)

    for path in walk_files(directory, errors.append):
        yield from drain_errors()
        # Opening a FIFO would block. Unlike the methods of Path, the functions of os.path never raise.
        is_special_file = os.path.exists(path) and not os.path.isfile(path)  # noqa: PTH110, PTH113
        if not is_special_file and (has_image_suffix(path.name) or _has_image_signature(path)):
            yield BatchInput(str(path), path)
    yield from drain_errors()


def _create_unreadable_input(path: object, error: Exception) -> BatchInput:
    return BatchInput(str(path), create_unreadable_error(path, error))


def _has_image_signature(path: Path) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        return detect_format(file.read(SIGNATURE_BYTES)) is not None
    return False


def _discover_path_inputs(path: Path) -> Iterator[DiscoveredInput]:
    try:
        if path.is_dir():
            yield from discover_directory_images(path)
            return
        # A pipe can be read only once, so its content is read here. A regular file is opened again later.
        with path.open("rb") as file:
            prefix = file.peek(ARCHIVE_SIGNATURE_BYTES)
            if is_archive(prefix) and not (detect_format(prefix) or has_image_suffix(path.name)):
                yield from [ArchiveInput(path)] if path.is_file() else _read_archive_inputs(str(path), file)
            else:
                yield BatchInput(str(path), path if path.is_file() else file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        yield _create_unreadable_input(path, error)


def _read_archive_inputs(archive_name: str, file: io.BufferedReader) -> Iterator[BatchInput]:
    member_name = None
    try:
        for member_name, image in read_image_members(file):
            yield BatchInput(f"{archive_name}!{member_name}", image)
    except ImageError as error:
        yield BatchInput(archive_name, error)
    else:
        if member_name is None:
            message = "The archive contains no images. Extract any nested archives first."
            yield BatchInput(archive_name, ImageError("not_an_image", message))


def _read_standard_input() -> Iterator[DiscoveredInput]:
    """Read one image, one archive or a list of paths from standard input."""
    # `sys.stdin.buffer` is avoided, because Python aborts at exit if a thread is still blocked reading it.
    with open(sys.stdin.fileno(), "rb", closefd=False) as file:
        prefix = file.peek(ARCHIVE_SIGNATURE_BYTES)
        if detect_format(prefix):
            yield BatchInput(STANDARD_INPUT, file.read(MAX_BYTES + 1))
        elif is_archive(prefix):
            yield from _read_archive_inputs(STANDARD_INPUT, file)
        else:
            yield from _read_path_list(file)


def _read_path_list(file: io.BufferedReader) -> Iterator[DiscoveredInput]:
    while line := file.readline(_MAX_LINE_BYTES):
        if b"\0" in line or len(line) == _MAX_LINE_BYTES:
            message = "Standard input is not an image, an archive or a list of paths. Pass one UTF-8 path per line."
            yield BatchInput(STANDARD_INPUT, ImageError("unreadable", message))
            return
        name = os.fsdecode(line).removeprefix("\ufeff").rstrip("\r\n")
        if name.strip():
            yield from _discover_path_inputs(Path(name if os.path.lexists(name) else name.strip()))

"""Files, directories and archives as a Ray dataset. They are read on the driver's node, so no shared disk is needed."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow
import ray.data
from ray.data.block import BlockMetadata

from trtship.batch.discovery import ArchiveInput, BatchInput, DiscoveredInput, expand_archives, list_inputs
from trtship.errors import ImageError
from trtship.runtime.imaging.formats import read_file
from trtship.runtime.results import Failure, format_json_line
from trtship.types import StrPath

_MAX_FILES_PER_TASK = 256
_MAX_BLOCK_BYTES = 8 << 20  # with Ray's default of 128 MiB, a job of 1,000 images would run on one worker
_MAX_CONCURRENT_READS = 4
_SCHEMA = pyarrow.schema({"source": "string", "bytes": "binary", "line": "string", "identity": "string"})


def read_pictures(inputs: StrPath | Iterable[StrPath]) -> "ray.data.Dataset":
    """Create a Ray dataset with one row for each image that `trtship predict` finds in `inputs`.

    The files are read lazily on the calling machine, which must be a node of the cluster. One task reads each archive.

    Args:
        inputs: One or more paths of image files, directories or archives.

    Returns:
        A dataset for `Predictor`. Its columns are `source` (the image's name), `bytes` (the encoded image), `identity`
        (a key that changes with the file) and `line` (JSON with the source and any read error). A file that cannot be
        read has a row with empty `bytes`.

    Raises:
        OptionError: An image or an archive comes from a pipe, which a retried task could not read again.
    """
    return create_dataset(list_inputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs))


def create_dataset(inputs: Sequence[DiscoveredInput]) -> "ray.data.Dataset":
    """Split `inputs`, in order, into read tasks of one archive or up to `_MAX_FILES_PER_TASK` files."""
    shards: list[list[DiscoveredInput]] = []
    for is_archive, group in itertools.groupby(inputs, lambda entry: isinstance(entry, ArchiveInput)):
        while shard := list(itertools.islice(group, 1 if is_archive else _MAX_FILES_PER_TASK)):
            shards.append(shard)
    # num_cpus=0 because read tasks are I/O-bound, and the model actors may have reserved every core of this node.
    dataset = ray.data.read_datasource(
        _ImageDatasource(shards or [[]]),
        override_num_blocks=len(shards) or 1,
        num_cpus=0,
        concurrency=_MAX_CONCURRENT_READS,
    )
    dataset.context.target_max_block_size = _MAX_BLOCK_BYTES
    return dataset


class _ImageDatasource(ray.data.Datasource):  # type: ignore[misc]
    supports_distributed_reads = False

    def __init__(self, shards: list[list[DiscoveredInput]]) -> None:
        super().__init__()
        self._shards, self._working_directory = shards, Path.cwd()

    def get_name(self) -> str:
        return "Images"

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[Any]:
        metadata = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ray.data.ReadTask(partial(_read_blocks, shard, self._working_directory), metadata, _SCHEMA)
            for shard in self._shards
        ]


def _read_blocks(shard: list[DiscoveredInput], working_directory: Path) -> Iterator[Any]:
    rows, byte_count = [], 0
    with contextlib.chdir(working_directory):
        for batch_input in expand_archives(shard):
            rows.append(_read_row(batch_input))
            byte_count += len(rows[-1]["bytes"]) + len(rows[-1]["line"])
            if byte_count >= _MAX_BLOCK_BYTES // 4:
                yield pyarrow.Table.from_pylist(rows, _SCHEMA)
                rows, byte_count = [], 0
    yield pyarrow.Table.from_pylist(rows, _SCHEMA)


def _read_row(batch_input: BatchInput) -> dict[str, Any]:
    image = batch_input.image
    try:
        if isinstance(image, ImageError):
            raise image
        content, failure = image if isinstance(image, bytes) else read_file(image), None
    except ImageError as error:
        content, failure = b"", Failure.from_error(error)
    # Arrow requires valid UTF-8 and file names do not, so `source` is escaped and `line` has the exact name.
    return {
        "source": batch_input.source.encode(errors="backslashreplace").decode(),
        "bytes": content,
        "line": format_json_line(batch_input.source, failure),
        "identity": batch_input.identity,
    }

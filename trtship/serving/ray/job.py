"""`trtship predict --ray`: writing the JSON Lines output, and resuming an interrupted run."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path

from trtship.batch.discovery import ArchiveInput, BatchInput, DiscoveredInput, expand_archives, list_inputs
from trtship.batch.jsonl_writer import ErrorCounts, OutputRow, write_jsonl
from trtship.runtime.loading import LoadConfig
from trtship.serving.ray.cluster import connect_to_cluster


def predict_on_ray(config: LoadConfig, input_paths: Sequence[str], output_path: Path | None) -> ErrorCounts:
    """Write one JSON line per image to `output_path`, or to stdout if it is None. Returns the failures by kind."""
    config, inputs = config.resolve_bundles(), list_inputs(input_paths)

    def generate_rows(_: Iterator[BatchInput], completed_count: int) -> Generator[OutputRow]:
        with redirect_stdout(sys.stderr), connect_to_cluster():  # Ray's messages must not mix with the rows on stdout
            from trtship.serving.ray.execution import run_pipeline

            yield from run_pipeline(config, skip_completed_inputs(inputs, completed_count))

    execution_key = ("ray", config.backend, config.precision, config.device)
    return write_jsonl(generate_rows, expand_archives(inputs), output_path, config, execution_key)


def skip_completed_inputs(inputs: Sequence[DiscoveredInput], completed_count: int) -> Sequence[DiscoveredInput]:
    """Return `inputs` without their first `completed_count` images, counting each archive member as one.

    Those images must already have been iterated, because an archive's `read_count` is used as its length.
    """
    for index, entry in enumerate(inputs):
        image_count = entry.read_count if isinstance(entry, ArchiveInput) else 1
        if isinstance(entry, ArchiveInput) and completed_count <= image_count:  # the archive may have unread members
            return [ArchiveInput(entry.path, completed_count), *inputs[index + 1 :]]
        if completed_count == 0:
            return inputs[index:]
        completed_count -= image_count
    return []

"""Writes the results of a batch job as JSON Lines."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import trtship
from trtship.batch.annotation import can_annotate_task, save_annotated_image
from trtship.batch.archives import is_archive
from trtship.batch.directories import has_image_suffix
from trtship.batch.discovery import STANDARD_INPUT, BatchInput, discover_directory_images, predict_inputs, read_inputs
from trtship.batch.journal import open_journal
from trtship.errors import DatasetError, ImageError, OptionError
from trtship.progress import track_iteration
from trtship.runtime.imaging.formats import detect_format
from trtship.runtime.loading import LoadConfig
from trtship.runtime.results import Failure, format_json_line

log = logging.getLogger(__name__)

ErrorCounts = Counter[str | None]  # row counts by error kind; successful rows are counted under None
OutputRow = tuple[str, str, str | None]  # the input's identity, its JSON line and its error kind


def check_paths(inputs: Sequence[str], output_path: Path | None, annotation_directory: Path | None) -> None:
    """Validate a job's paths before the model is loaded.

    Raises OptionError if an output would overwrite an input or be read as one, and DatasetError if an input directory
    contains no images.
    """
    input_paths = [Path(name) for name in inputs if name != STANDARD_INPUT]
    if output_path and _would_overwrite_input(output_path, input_paths):
        raise OptionError(
            f"The JSON Lines output cannot replace {output_path}, which is an input, image, archive or directory.",
            remedy="Pass another path, such as -o results.jsonl.",
        )
    for directory in filter(Path.is_dir, input_paths):
        if annotation_directory and annotation_directory.resolve().is_relative_to(directory.resolve()):
            raise OptionError(
                f"The annotated images in --draw {annotation_directory} would be read as inputs.",
                remedy=f"Pass a directory outside {directory}.",
            )
        if not any(discover_directory_images(directory)):
            raise DatasetError(
                f"{directory} contains no images.",
                remedy="Pass a directory of JPEG, PNG or WebP files, or the path of each archive.",
            )


def _would_overwrite_input(output_path: Path, input_paths: Sequence[Path]) -> bool:
    """Any image or archive counts as an input, since the shell expands `-o *.jpg` to make the first one the output."""
    if has_image_suffix(output_path.name) or output_path.is_dir():
        return True
    if not output_path.is_file():
        return False
    with output_path.open("rb") as file:
        prefix = file.peek()
    return (
        bool(detect_format(prefix))
        or is_archive(prefix)
        or any(path.exists() and output_path.samefile(path) for path in input_paths)
    )


def predict_to_jsonl(
    config: LoadConfig, inputs: Sequence[str], output_path: Path | None, annotation_directory: Path | None
) -> ErrorCounts:
    """Load the model and write one row for each image in `inputs`, and optionally an annotated copy of the image."""
    config = config.resolve_bundles()
    with config.load() as model:
        if annotation_directory and not can_annotate_task(model.description.task):
            raise OptionError(f"Results of the {model.description.task} task cannot be drawn.", remedy="Omit --draw.")

        def generate_rows(remaining_inputs: Iterator[BatchInput], completed_count: int) -> Generator[OutputRow]:
            if annotation_directory:
                annotation_directory.mkdir(parents=True, exist_ok=True)
            predictions = predict_inputs(model, remaining_inputs)
            for row_number, (batch_input, result) in enumerate(predictions, completed_count + 1):
                error_kind = None
                if isinstance(result, Failure):
                    error_kind = result.kind
                elif annotation_directory:
                    try:
                        save_annotated_image(annotation_directory, row_number, batch_input, result)
                    except ImageError as error:  # the file was modified after its prediction
                        log.warning("Cannot annotate %r. %s", batch_input.source, error)
                yield batch_input.identity, format_json_line(batch_input.source, result), error_kind

        extra_settings = (str(model.choice), annotation_directory)
        return write_jsonl(generate_rows, read_inputs(inputs), output_path, config, extra_settings)


def write_jsonl(
    generate_rows: Callable[[Iterator[BatchInput], int], Generator[OutputRow]],
    inputs: Iterator[BatchInput],
    output_path: Path | None,
    config: LoadConfig,
    extra_settings: object,
) -> ErrorCounts:
    """Write the rows to `output_path`, or to standard output if it is None.

    `generate_rows` receives the remaining inputs and the number of completed rows. An interrupted job resumes only if
    `config` and `repr(extra_settings)` are unchanged.
    """
    error_counts, journal = ErrorCounts(), None
    with ExitStack() as stack:
        if output_path is None:
            file = sys.stdout.buffer
        elif output_path.exists() and not output_path.is_file():  # a pipe or a device
            file = stack.enter_context(output_path.open("wb"))
        else:
            screen = config.screen and (config.screen.labels, config.screen.threshold)
            settings = (trtship.__version__, config.version, screen, config.exact, config.options, extra_settings)
            journal = stack.enter_context(open_journal(output_path, ascii(settings)))
            inputs = journal.skip_completed_inputs(inputs, lambda row: error_counts.update([parse_error_kind(row)]))
        rows = stack.enter_context(closing(generate_rows(inputs, error_counts.total())))
        for identity, line, error_kind in track_iteration(rows, "Predicting", None):
            error_counts[error_kind] += 1
            if journal:
                journal.append_row(identity, line.encode() + b"\n")
            else:
                file.write(line.encode() + b"\n")
                file.flush()
    return error_counts


def parse_error_kind(line: str | bytes) -> str | None:
    """Return the `error.kind` field of a JSON line, or None for a successful row."""
    error_kind: str | None = json.loads(line).get("error", {}).get("kind")
    return error_kind


def report_failures(error_counts: ErrorCounts) -> None:
    """Log a warning if some inputs failed. Raises DatasetError instead if one was unreadable or none succeeded."""
    failure_count = error_counts.total() - error_counts[None]
    breakdown = ", ".join(f"{count} {kind}" for kind, count in error_counts.most_common() if kind)
    summary = f"{failure_count} of {error_counts.total()} inputs failed ({breakdown})."
    remedy = 'See the "error" field of their rows.'
    if error_counts["unreadable"] or (failure_count and not error_counts[None]):
        raise DatasetError(summary, remedy=remedy)
    if failure_count:
        log.warning("%s %s", summary, remedy)

"""A journal of the rows that a batch job has written, so that an interrupted job can resume."""

import fcntl
import hashlib
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trtship.batch.discovery import BatchInput
from trtship.bundle.atomic import open_atomic
from trtship.errors import OptionError

log = logging.getLogger(__name__)

_CHECKSUM_LENGTH = 16  # hexadecimal digits


@contextmanager
def open_journal(output_path: Path, settings: str) -> Iterator["Journal"]:
    """Open and lock the journal `<output_path>.partial`. If the block succeeds, its rows replace `output_path`.

    Raises OptionError if another process holds the lock, or if the existing file is not a journal.
    """
    output_path = output_path.resolve() if output_path.is_symlink() else output_path  # /dev/stdout is a symbolic link
    journal_path = output_path.with_name(f"{output_path.name}.partial")
    journal_path.parent.mkdir(parents=True, exist_ok=True)
    with journal_path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(
                f"Another run is writing {output_path}.", remedy="Wait for it to finish, or pass another --output path."
            ) from None
        file.seek(0)
        if not re.fullmatch(rb"[0-9a-f\0]*( \{?)?", file.read(_CHECKSUM_LENGTH + 2)):
            raise OptionError(
                f"{journal_path} already exists and is not a trtship journal.",
                remedy="Move it, or pass another --output path.",
            )
        if output_path.exists():  # the journal contains the same rows, so it gets the same permissions
            journal_path.chmod(output_path.stat().st_mode & 0o666 | 0o600)
        try:
            yield Journal(file, settings)
        except BaseException:
            if journal_path.stat().st_size:
                log.info("The completed rows are in %s. Run the same command to resume.", journal_path)
            else:
                journal_path.unlink()
            raise
        file.seek(0)
        with open_atomic(output_path) as output_file:
            output_file.writelines(line[_CHECKSUM_LENGTH + 1 :] for line in file)
        journal_path.unlink()


class Journal:
    """Each line is a checksum and a row. The checksum covers the row, its input's identity and the job's `settings`.

    A row is therefore reused only if it is complete, and this job would write the same row at the same position.
    """

    def __init__(self, file: BinaryIO, settings: str) -> None:
        self._file, self._settings_digest = file, hashlib.sha256(settings.encode()).digest()

    def skip_completed_inputs(
        self, inputs: Iterator[BatchInput], on_reused_row: Callable[[bytes], None]
    ) -> Iterator[BatchInput]:
        """Return the inputs that have no valid row yet, and truncate the journal after the last valid row."""
        self._file.seek(0)
        row_count, end_offset, lookahead = 0, 0, []
        for line in self._file:
            lookahead, row = list(itertools.islice(inputs, 1)), line[_CHECKSUM_LENGTH + 1 :]
            if not lookahead or line != self._format_line(lookahead[0].identity, row):
                if line.endswith(b"\n"):
                    log.info("The inputs or settings differ from the previous run, starting at row %d.", row_count + 1)
                break
            on_reused_row(row)
            row_count, end_offset, lookahead = row_count + 1, end_offset + len(line), []
        self._file.truncate(end_offset)
        if row_count:
            log.info("Resuming after %d rows.", row_count)
        return itertools.chain(lookahead, inputs)

    def append_row(self, identity: str, row: bytes) -> None:
        self._file.write(self._format_line(identity, row))
        self._file.flush()

    def _format_line(self, identity: str, row: bytes) -> bytes:
        checksum = hashlib.sha256(self._settings_digest + identity.encode() + row)
        return checksum.hexdigest()[:_CHECKSUM_LENGTH].encode() + b" " + row

"""Bundle storage: hash-verified reads and atomic updates."""

import errno
import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from trtship.bundle.atomic import create_staging_directory, lock_directory, replace_directory, write_file
from trtship.bundle.calibration_record import METHOD_PREQUANTIZED, CalibrationRecord
from trtship.bundle.manifest import (
    BUNDLE_FILE_PATTERN,
    CALIBRATION_FILE,
    FORMAT_VERSION,
    MANIFEST_FILE,
    REFERENCE_FILE,
    Engine,
    FileRecord,
    Manifest,
    Precision,
    QuantizationTarget,
    get_model_filename,
)
from trtship.bundle.schema import is_unknown_feature
from trtship.errors import BundleError
from trtship.types import StrPath

_UPGRADE_REMEDY = "Upgrade trtship."


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@dataclass
class Bundle:
    """A bundle directory and its parsed manifest.

    Attributes:
        path: The bundle directory.
        manifest: The contents of manifest.json.
    """

    path: Path
    manifest: Manifest

    @staticmethod
    def open(location: "StrPath | Bundle") -> "Bundle":
        """Read a bundle's manifest. The other files are verified when they are read.

        Args:
            location: A bundle directory, or a `Bundle`, which is returned unchanged.

        Returns:
            The bundle.

        Raises:
            BundleError: The manifest is missing or corrupt, or requires a newer version of trtship.
        """
        if isinstance(location, Bundle):
            return location
        path = Path(location)
        if not (path / MANIFEST_FILE).is_file():
            problem = f"is not a bundle: it has no {MANIFEST_FILE}" if path.exists() else "does not exist"
            raise BundleError(f"{path} {problem}.", remedy="Pass the output directory of `trtship convert`.")
        try:
            content = json.loads((path / MANIFEST_FILE).read_bytes())
            version = content.get("format_version") if isinstance(content, dict) else None
            if not isinstance(version, int):
                raise ValueError("format_version is missing or is not an integer")
            if version > FORMAT_VERSION:
                raise BundleError(
                    f"{path} has format_version {version}; this version of trtship supports up to {FORMAT_VERSION}.",
                    remedy=_UPGRADE_REMEDY,
                )
            return Bundle(path, Manifest.from_dict(content))
        except ValueError as error:
            if is_unknown_feature(error):
                raise BundleError(
                    f"{path} uses a feature that this version of trtship does not support: {error}.",
                    remedy=_UPGRADE_REMEDY,
                ) from None
            raise BundleError(
                f"{path / MANIFEST_FILE} is corrupt: {str(error).rstrip('.')}.",
                remedy=f"Copy the bundle again, or run: {_format_convert_command(path)}",
            ) from None

    def format_command(self, subcommand: str, *arguments: str) -> str:
        """Return the shell command `trtship SUBCOMMAND BUNDLE ARGUMENTS`. Only the bundle's path is quoted."""
        return " ".join(["trtship", subcommand, shlex.quote(str(self.path)), *arguments])

    def read(self, filename: str) -> bytes:
        """Read one of the bundle's files and verify it against the manifest.

        Args:
            filename: A key of `manifest.files`, such as `model.onnx`.

        Returns:
            The file's content.

        Raises:
            BundleError: The file is missing, truncated or corrupt, or was derived from a file that has been replaced.
        """
        path, record = self._resolve_path(filename), self.manifest.files.get(filename)
        if record is None or not path.is_file():
            raise self._create_integrity_error(filename, "is missing")
        content = path.read_bytes()
        if not content:
            raise self._create_integrity_error(filename, "is empty")
        if len(content) < record.size:
            raise self._create_integrity_error(filename, f"is truncated to {len(content):,} of {record.size:,} bytes")
        if compute_sha256(content) != record.sha256:
            raise self._create_integrity_error(filename, "does not match its hash in the manifest")
        if _is_stale(record, self.manifest.files):
            raise self._create_integrity_error(filename, "is stale: the file that it was derived from has changed")
        return content

    def read_calibration_record(self) -> CalibrationRecord | None:
        """Parse calibration.json. Returns None if it is missing or corrupt, so that calibration can replace it."""
        if self.get_integrity_error(CALIBRATION_FILE):
            return None
        try:
            return msgspec.json.decode(self.read(CALIBRATION_FILE), type=CalibrationRecord)
        except msgspec.DecodeError as error:
            raise BundleError(
                f"Cannot parse {self.path / CALIBRATION_FILE}: {error}.", remedy=_UPGRADE_REMEDY
            ) from None

    def is_prequantized(self) -> bool:
        """Return whether the INT8 scales were imported from the source model instead of calibrated."""
        record = self.read_calibration_record()
        return record is not None and record.method == METHOD_PREQUANTIZED

    def get_integrity_error(self, filename: str) -> str | None:
        """Return the message of the error that `read(filename)` raises, or None if the file is valid."""
        try:
            self.read(filename)
        except BundleError as error:
            return str(error)
        return None

    def _resolve_path(self, filename: str) -> Path:
        return self.path / filename

    def _create_integrity_error(self, filename: str, problem: str) -> BundleError:
        record = self.manifest.files.get(filename)
        if record and (engine := record.engine):
            command = self.format_command("build", f"--precision {engine.precision} --target sm{engine.sm}")
        elif Precision.INT8 in filename:
            command = self.format_command("calibrate", "IMAGES")
        else:
            command = _format_convert_command(self.path)
        return BundleError(f"{self.path / filename} {problem}.", remedy=f"Copy the bundle again, or run: {command}")


@dataclass
class BundleWriter(Bundle):
    """A bundle with uncommitted changes. New files are in `staging_directory`, and unchanged files are in `path`."""

    staging_directory: Path

    def add_file(self, filename: str, content: bytes, *, made_from: str | None, engine: Engine | None = None) -> None:
        """Add or replace a file, and remove every file that was derived, directly or not, from its old content.

        `made_from` is the name of the bundle file that `content` was derived from. `engine` describes a plan.
        """
        parent_sha256 = self.manifest.files[made_from].sha256 if made_from else None
        new_record = FileRecord(compute_sha256(content), len(content), parent_sha256, engine)
        records = {**self.manifest.files, filename: new_record}
        while stale_filename := next((name for name, record in records.items() if _is_stale(record, records)), None):
            del records[stale_filename]
            (self.staging_directory / stale_filename).unlink(missing_ok=True)
        write_file(self.staging_directory / filename, content)
        self.manifest = replace(self.manifest, files=records)

    def update_record(self, filename: str, **fields: Any) -> None:
        """Set `fields` in the manifest's `FileRecord` for `filename`."""
        records = self.manifest.files
        self.manifest = replace(self.manifest, files={**records, filename: replace(records[filename], **fields)})

    def add_calibration_record(self, record: CalibrationRecord) -> None:
        content = msgspec.json.format(msgspec.json.encode(record), indent=1)
        self.add_file(CALIBRATION_FILE, content, made_from=get_model_filename(Precision.INT8))

    def _resolve_path(self, filename: str) -> Path:
        staged_path = self.staging_directory / filename
        return staged_path if staged_path.exists() else self.path / filename


@contextmanager
def create_bundle(location: StrPath, manifest: Manifest) -> Iterator[BundleWriter]:
    """Yield a writer for a new bundle, which atomically replaces any bundle at `location` if the block succeeds."""
    check_destination(location)
    with _open_transaction(Path(location), manifest) as writer:
        yield writer


@contextmanager
def update_bundle(location: StrPath) -> Iterator[BundleWriter]:
    """Yield a writer for the bundle at `location`. Its changes are committed atomically if the block succeeds."""
    bundle = Bundle.open(location)
    with _open_transaction(bundle.path, bundle.manifest) as writer:
        yield writer


def check_destination(location: StrPath) -> None:
    """Raise BundleError unless `location` is unused, an empty directory or a bundle, which may be corrupt."""
    path = Path(location)
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    with suppress(BundleError):
        Bundle.open(path)
        return
    # Only trtship writes these file names, so they identify a bundle whose manifest is missing or corrupt.
    marker_filenames = (REFERENCE_FILE, get_model_filename(Precision.FP16, QuantizationTarget.ONNXRUNTIME))
    if not any((path / filename).exists() for filename in marker_filenames):
        raise BundleError(
            f"{path} exists and is not a bundle, so it was not overwritten.", remedy="Choose another output path."
        )


def _format_convert_command(path: Path) -> str:
    return f"trtship convert MODEL -o {shlex.quote(str(path))}"


def _is_stale(record: FileRecord, records: dict[str, FileRecord]) -> bool:
    """Return whether `record` was derived from a file whose hash is not in `records`."""
    return record.made_from is not None and all(other.sha256 != record.made_from for other in records.values())


def _read_manifest_bytes(directory: Path) -> bytes:
    return (directory / MANIFEST_FILE).read_bytes() if (directory / MANIFEST_FILE).is_file() else b""


@contextmanager
def _open_transaction(path: Path, manifest: Manifest) -> Iterator[BundleWriter]:
    """Stage changes to the bundle at `path`, and commit them unless another process has changed its manifest."""
    destination = path.resolve()
    initial_manifest_bytes = _read_manifest_bytes(destination)
    try:
        with create_staging_directory(destination) as staging_directory:
            writer = BundleWriter(path, manifest, staging_directory)
            yield writer
            write_file(staging_directory / MANIFEST_FILE, writer.manifest.to_json().encode())
            with lock_directory(destination.parent):
                if _read_manifest_bytes(destination) != initial_manifest_bytes:
                    raise BundleError(f"Another process modified {path} concurrently.", remedy="Run the command again.")
                working_directory = Path.cwd()
                _stage_unchanged_files(destination, writer)
                replace_directory(staging_directory, destination)
                if working_directory.is_relative_to(destination):
                    os.chdir(working_directory)  # the process's working directory is still the replaced inode
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = f"Free disk space in {destination.parent}, or write the bundle to another file system."
        else:
            remedy = f"Atomic replacement requires {destination.parent} to be writable and on the same file system."
        raise BundleError(f"Cannot write {path}: {error}. Nothing was changed.", remedy=remedy) from error


def _stage_unchanged_files(bundle_directory: Path, writer: BundleWriter) -> None:
    """Link the bundle's unchanged files, and any user files in `bundle_directory`, into the staging directory."""
    if not bundle_directory.exists():
        return

    def is_superseded(filename: str) -> bool:
        is_removed = BUNDLE_FILE_PATTERN.fullmatch(filename) is not None and filename not in writer.manifest.files
        return is_removed or (writer.staging_directory / filename).is_file()

    def list_superseded_files(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if is_superseded(str(Path(directory, name).relative_to(bundle_directory)))]

    shutil.copytree(
        bundle_directory,
        writer.staging_directory,
        symlinks=True,
        ignore=list_superseded_files,
        copy_function=_link_or_copy_file,
        dirs_exist_ok=True,
    )


def _link_or_copy_file(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # FAT and some network file systems do not support hard links
        shutil.copy2(source, destination)

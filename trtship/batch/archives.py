"""Streams the images in tar, zip and WARC archives, without extracting them to disk."""

import bz2
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any, Self

from trtship.batch.directories import has_image_suffix, is_hidden
from trtship.errors import ImageError, summarize_exception
from trtship.runtime.imaging.formats import SIGNATURE_BYTES, check_byte_count, detect_format

# A member's name, and its content or the error that prevented reading it.
ArchiveMember = tuple[str, bytes | ImageError]

ARCHIVE_SIGNATURE_BYTES = tarfile.BLOCKSIZE

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ\0": lzma.open}
_ZIP_SIGNATURE = re.compile(rb"PK\x03\x04|PK\x05\x06")
_WARC_SIGNATURE = re.compile(rb"WARC/\d")
_TAR_SIGNATURE = re.compile(rb".{257}ustar", re.DOTALL)
_CHUNK_BYTES = 1 << 20
_TRUNCATION_REASON = "unexpected end of file"


def is_archive(prefix: bytes) -> bool:
    """Whether a file's first `ARCHIVE_SIGNATURE_BYTES` bytes match an archive or compression signature."""
    signatures = (_ZIP_SIGNATURE, _WARC_SIGNATURE, _TAR_SIGNATURE)
    return prefix.startswith(tuple(_DECOMPRESSORS)) or any(signature.match(prefix) for signature in signatures)


def read_image_members(file: io.BufferedReader) -> Iterator[ArchiveMember]:
    """Yield each member that has an image's suffix, Content-Type or signature.

    Raises ImageError if the rest of the archive cannot be read.
    """
    try:
        prefix = file.peek(ARCHIVE_SIGNATURE_BYTES)
        if _ZIP_SIGNATURE.match(prefix):
            yield from _read_zip_images(file)
            return
        for signature, open_decompressor in _DECOMPRESSORS.items():
            if prefix.startswith(signature):
                file = open_decompressor(file)
        if _WARC_SIGNATURE.match(file.peek(ARCHIVE_SIGNATURE_BYTES)):
            yield from _read_warc_images(_WarcStream(file))
        else:
            yield from _read_tar_images(file)
    except ImageError:
        raise
    except Exception as error:  # each archive library and decompressor has its own exception types
        raise ImageError(
            "unreadable",
            f"The file is not a complete tar, zip or WARC archive ({summarize_exception(error)}), so any remaining "
            "images have no result. Download or copy it again.",
        ) from None


def _read_member_if_image(
    name: str, content: IO[bytes], byte_count: int, *, is_declared_image: bool
) -> Iterator[ArchiveMember]:
    chunks = [content.read(SIGNATURE_BYTES)]
    if not (is_declared_image or detect_format(chunks[0])):
        return
    try:
        check_byte_count(byte_count)
        while chunk := content.read(_CHUNK_BYTES):  # the decompressed size of an HTTP body is not known in advance
            chunks.append(chunk)
            check_byte_count(sum(map(len, chunks)))
    except ImageError as error:
        yield name, ImageError(error.kind, error.message)
        return
    data = b"".join(chunks)
    chunks.clear()
    yield name, data


def _has_image_name(name: str) -> bool:
    """Hidden files such as `._a.jpg` are excluded. One that contains an image is still detected by its signature."""
    return has_image_suffix(name) and not is_hidden(name.rpartition("/")[2])


def _read_zip_images(file: IO[bytes]) -> Iterator[ArchiveMember]:
    if not file.seekable():
        raise ImageError(
            "unreadable",
            "A zip archive cannot be read from a pipe, because its central directory is at the end. "
            "Pass its path, or pipe a tar archive.",
        )
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename
            try:
                if not member.is_dir():
                    with archive.open(member) as content:
                        yield from _read_member_if_image(
                            name, content, member.file_size, is_declared_image=_has_image_name(name)
                        )
            except Exception as error:  # the central directory still locates the remaining members
                reason = "it is encrypted" if member.flag_bits & 1 else summarize_exception(error)
                yield name, ImageError("unreadable", f"Cannot read the zip member: {reason}. Recreate the archive.")


def _read_tar_images(file: IO[bytes]) -> Iterator[ArchiveMember]:
    # `ignore_zeros` continues past an end-of-archive marker, so that concatenated archives are read completely.
    with tarfile.open(
        fileobj=file, mode="r|", bufsize=1 << 16, ignore_zeros=True, tarinfo=_create_strict_tarinfo_class()
    ) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # TarFile would otherwise cache every header
            if member.isfile() and (content := archive.extractfile(member)):
                yield from _read_member_if_image(
                    member.name, content, member.size, is_declared_image=_has_image_name(member.name)
                )


def _create_strict_tarinfo_class() -> type[tarfile.TarInfo]:
    """Create a TarInfo class that raises on a corrupt or missing header, which tarfile would silently ignore.

    The class stores parser state, so each archive needs its own.
    """

    class StrictTarInfo(tarfile.TarInfo):
        follows_zero_block = False

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                is_zero_block = type(error).__name__ == "EOFHeaderError"
                if not is_zero_block and not (cls.follows_zero_block and type(error).__name__ == "EmptyHeaderError"):
                    raise tarfile.ReadError("corrupt or truncated header") from None
                cls.follows_zero_block = True
                raise
            cls.follows_zero_block = False
            return header

    return StrictTarInfo


@dataclass
class _WarcStream:
    """A forward-only stream that converts a decompressor's EOFError, which warcio treats as a normal end of file."""

    file: io.BufferedReader
    position: int = 0
    has_partial_line: bool = False

    def read(self, size: int) -> bytes:
        try:
            chunk = self.file.read1(size)
        except EOFError:
            raise OSError(_TRUNCATION_REASON) from None
        if chunk:
            self.position, self.has_partial_line = self.position + len(chunk), not chunk.endswith(b"\n")
        return chunk

    def tell(self) -> int:
        return self.position


def _read_warc_images(stream: _WarcStream) -> Iterator[ArchiveMember]:
    from warcio.archiveiterator import WARCIterator

    records, end_offset = WARCIterator(stream), 0
    for record in records:
        members = []
        if record.rec_type in ("response", "resource"):
            headers = record.http_headers
            content_type = headers.get_header("Content-Type", "") if headers else record.content_type or ""
            is_declared_image = content_type.lower().startswith("image/") and (
                not headers or headers.get_statuscode().startswith("2")
            )
            uri = record.rec_headers.get_header("WARC-Target-URI", "")
            members = list(_read_member_if_image(uri, record.content_stream(), 0, is_declared_image=is_declared_image))
        while record.raw_stream.read(_CHUNK_BYTES):
            pass
        if record.length is None or record.raw_stream.limit:
            raise OSError(_TRUNCATION_REASON)
        yield from members
        records.read_to_end()
        end_offset = records.offset
    if end_offset < stream.position or stream.has_partial_line:  # warcio stops without an error at a truncated header
        raise OSError(_TRUNCATION_REASON)

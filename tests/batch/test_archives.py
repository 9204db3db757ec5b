import gzip
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batch.archive_builders import (
    IMAGE_MEMBERS,
    JPEG_A,
    JPEG_B,
    MEMBERS,
    build_tar,
    build_warc,
    build_zip,
    summarize_inputs,
)
from trtship.runtime.imaging import formats

BUILDERS = {
    "tar": build_tar,
    **{f"tar.{compression}": partial(build_tar, compression=compression) for compression in ("gz", "bz2", "xz")},
    "zip": build_zip,
    "warc": partial(build_warc, compressed=False),
    "warc.gz": build_warc,
    "warc in one gzip stream": lambda members: gzip.compress(build_warc(members, compressed=False)),
}
TWO_IMAGES = {"a.jpg": JPEG_A, "b.jpg": JPEG_B}


def read_archive(content):
    Path("archive").write_bytes(content)
    return summarize_inputs("archive")


@pytest.mark.parametrize("archive_format", BUILDERS)
def test_archive_is_detected_by_signature_and_yields_image_members(archive_format, stdin_reader):
    content = BUILDERS[archive_format](MEMBERS)
    assert read_archive(content) == [(f"archive!{name}", image) for name, image in IMAGE_MEMBERS.items()]
    piped_members = [(f"-!{name}", image) for name, image in IMAGE_MEMBERS.items()]
    assert stdin_reader(content) == ([("-", "unreadable")] if archive_format == "zip" else piped_members)


@pytest.mark.parametrize("archive_format", [name for name in BUILDERS if name not in ("warc", "warc.gz")])
@given(length_ratio=st.floats(0, 1))
def test_truncated_archive_yields_all_images_or_reports_error(archive_format, length_ratio):
    content = BUILDERS[archive_format](TWO_IMAGES)
    rows = read_archive(content[: 300 + round(length_ratio * (len(content) - 300))])
    images = [image for _, image in rows if image != "unreadable"]
    assert images == [JPEG_A, JPEG_B][: len(images)]
    assert len(images) == 2 or rows[-1:] == [("archive", "unreadable")]


@pytest.mark.parametrize("archive_format", ["warc", "warc.gz"])
def test_warc_truncated_inside_record_reports_error(archive_format):
    """WARC has no end marker, so truncation at a record boundary is undetectable."""
    content = BUILDERS[archive_format](TWO_IMAGES)
    last_record_offset = content.rindex(b"WARC/1" if archive_format == "warc" else b"\x1f\x8b\x08\0")
    expected = [("archive!a.jpg", JPEG_A), ("archive", "unreadable")]
    for length in range(last_record_offset + 2, len(content) - 20):
        assert read_archive(content[:length]) == expected, length - last_record_offset


def test_tar_with_missing_or_corrupt_header_reports_error():
    content = build_tar(TWO_IMAGES)
    header_offset = content.index(b"b.jpg")
    for invalid in (content[:header_offset], content[:header_offset] + b"x" + content[header_offset + 1 :]):
        assert read_archive(invalid) == [("archive!a.jpg", JPEG_A), ("archive", "unreadable")]


def test_concatenated_tars_yield_all_members():
    content = build_tar({"a.jpg": JPEG_A}) + build_tar({"b.jpg": JPEG_B})
    assert read_archive(content) == [("archive!a.jpg", JPEG_A), ("archive!b.jpg", JPEG_B)]


def test_corrupt_zip_member_does_not_affect_other_members():
    content = bytearray(build_zip(TWO_IMAGES))
    content[400] ^= 0xFF
    assert read_archive(content) == [("archive!a.jpg", "unreadable"), ("archive!b.jpg", JPEG_B)]


def test_warc_decodes_chunked_gzip_body():
    body, headers = gzip.compress(JPEG_A), [("Content-Encoding", "gzip"), ("Transfer-Encoding", "chunked")]
    chunked_body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
    assert read_archive(build_warc({"a.JPG": chunked_body}, extra_headers=headers)) == [("archive!a.JPG", JPEG_A)]


def test_warc_ignores_content_type_of_non_2xx_response():
    assert read_archive(build_warc({"a.JPG": b""}, status="304 Not Modified")) == [("archive", "not_an_image")]


@pytest.mark.parametrize("archive_format", ["tar.gz", "zip", "warc.gz"])
def test_oversized_member_is_rejected_without_buffering(archive_format, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 1 << 20)
    content = BUILDERS[archive_format]({"a.jpg": JPEG_A + bytes(64 << 20), "b.jpg": JPEG_B})
    tracemalloc.start()
    rows, peak_bytes = read_archive(content), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [("archive!a.jpg", "too_large"), ("archive!b.jpg", JPEG_B)] and peak_bytes < 48 << 20

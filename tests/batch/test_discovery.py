import gzip
import os

import pytest

from tests.batch.archive_builders import JPEG_A, JPEG_B, MEMBERS, build_tar, build_zip, summarize_inputs


def test_file_with_image_suffix_is_not_opened_as_archive(tmp_path):
    (tmp_path / "a.jpg").write_bytes(content := gzip.compress(b"<html>"))
    assert summarize_inputs("a.jpg") == [("a.jpg", content)]


def test_directory_yields_images_by_suffix_or_signature_and_skips_fifo(tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name, content in {"a.jpg": JPEG_A, "cache_01": JPEG_B, "Thumbs.db": b"x", "z.zip": build_zip(MEMBERS)}.items():
        (directory / name).write_bytes(content)
    os.mkfifo(directory / "pipe.jpg")
    expected = [("in/a.jpg", JPEG_A), ("in/cache_01", JPEG_B), ("missing", "unreadable")]
    assert summarize_inputs("in", "missing") == expected


@pytest.mark.parametrize("text", ["a b.jpg\né.tar\n", "\ufeffa b.jpg\r\n\r\né.tar", "  a b.jpg \n \n./é.tar\n\n"])
def test_path_list_accepts_bom_crlf_and_whitespace(stdin_reader, tmp_path, text):
    (tmp_path / "a b.jpg").write_bytes(JPEG_A)
    (tmp_path / "é.tar").write_bytes(build_tar({"b.jpg": JPEG_B}))
    assert stdin_reader(text.encode()) == [("a b.jpg", JPEG_A), ("é.tar!b.jpg", JPEG_B)]


def test_stdin_accepts_single_image_or_empty_input(stdin_reader):
    assert stdin_reader(JPEG_A) == [("-", JPEG_A)]
    assert stdin_reader(b"") == []


def test_stdin_rejects_utf16_path_list(stdin_reader):
    assert stdin_reader("a.jpg\n".encode("utf-16")) == [("-", "unreadable")]

"""Builds archives in memory, and summarizes the inputs that trtship reads from them."""

import io
import tarfile
import zipfile
from pathlib import Path

from warcio import StatusAndHeaders, WARCWriter

from tests.synthetic_images import create_noise, encode_image
from trtship import ImageError
from trtship.batch.discovery import read_inputs

JPEG_A, JPEG_B = (encode_image(create_noise(seed, 20, 20), "JPEG") for seed in range(2))
MEMBERS = {
    "a.JPG": JPEG_A,
    "notes.txt": b"text",
    "x/._a.jpg": b"\0\5\x16\7",
    "x/no suffix": JPEG_B,
    "../page.jpg": b"<html>",
}
IMAGE_MEMBERS = {name: MEMBERS[name] for name in ("a.JPG", "x/no suffix", "../page.jpg")}
_URI_PREFIX = "http://example.com/"


def build_tar(members, compression=""):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, content in members.items():
            (header := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def build_zip(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_warc(members, compressed=True, status="200 OK", extra_headers=()):
    warc_writer = WARCWriter(file := io.BytesIO(), gzip=compressed)
    warc_writer.write_record(warc_writer.create_warcinfo_record("crawl", {"software": "test"}))
    for name, content in members.items():
        content_type = "image/jpeg" if name in IMAGE_MEMBERS and "." in name else "text/plain"
        headers = StatusAndHeaders(status, [("Content-Type", content_type), *extra_headers], "HTTP/1.1")
        uri = _URI_PREFIX + name.replace(" ", "%20")
        record = warc_writer.create_warc_record(uri, "response", io.BytesIO(content), http_headers=headers)
        warc_writer.write_record(record)
    return file.getvalue()


def summarize_inputs(*paths):
    """Return each input's source, with its bytes or its error kind."""

    def summarize_image(image):
        if isinstance(image, ImageError):
            return image.kind
        return image.read_bytes() if isinstance(image, Path) else image

    return [
        (batch_input.source.replace(_URI_PREFIX, "").replace("%20", " "), summarize_image(batch_input.image))
        for batch_input in read_inputs(paths)
    ]

"""JPEG cases that Pillow does not handle: very high resolutions, excessive scan counts and a missing EOI marker."""

import io
import itertools
import math
import re
from typing import cast

from PIL import Image, JpegImagePlugin

from trtship.errors import ImageError

END_MARKER = b"\xff\xd9"  # EOI
MAX_SCAN_COUNT = 100  # the maximum that libjpeg's tools write; a typical progressive file has about 10

# An SOS header: length, component count, component selectors, first and last coefficient, successive approximation.
_SCAN_HEADER = re.compile(rb"\xff\xda\0(?:\x08\x01..|\x0a\x02....|\x0c\x03.{6}|\x0e\x04.{8})...", re.DOTALL)
_MAX_SCAN_HEADER_BYTES = 16
_MAX_SEGMENT_COUNT = 1000
_SEGMENT_HEADER = re.compile(rb"\xff([\xc0-\xcf\xdb-\xfe])(..)", re.DOTALL)  # the groups are the marker and length
_FRAME_MARKERS = b"\xc0\xc1\xc2"  # SOF0 to SOF2, whose segments contain the image size


class LargeJpegImageFile(JpegImagePlugin.JpegImageFile):
    """A JPEG reader that bypasses Pillow's decompression bomb check. The caller must limit the size itself.

    Pillow warns from 89 megapixels and raises from 179, which phone cameras exceed. Its only public setting,
    `Image.MAX_IMAGE_PIXELS`, is process-wide and also protects the application's own code. A larger header is therefore
    parsed as 1x1 and its size restored, through `_open` and `_size`, which Pillow defines for plugin subclasses.
    """

    def _open(self) -> None:
        file = cast(io.BytesIO, self.fp)
        data, offset = file.getvalue(), 2
        for _ in range(_MAX_SEGMENT_COUNT):
            segment = _SEGMENT_HEADER.match(data, offset)
            if not segment or segment[1] in _FRAME_MARKERS:
                break
            offset = segment.start(2) + max(int.from_bytes(segment[2]), 2)
        offset = segment.end() + 1 if segment and segment[1] in _FRAME_MARKERS else len(data)
        height, width = int.from_bytes(data[offset : offset + 2]), int.from_bytes(data[offset + 2 : offset + 4])
        if width * height <= (Image.MAX_IMAGE_PIXELS or math.inf):
            super()._open()
            return
        self.fp = io.BytesIO(data[:offset] + b"\0\1\0\1" + data[offset + 4 :])
        super()._open()
        file.seek(self.fp.tell())
        self.fp, self._size = file, (width, height)
        self.tile = [tile._replace(extents=tile.extents and (0, 0, width, height)) for tile in self.tile]


def has_multiple_scans(data: bytes, scan_offset: int, image: Image.Image) -> bool:
    """Whether `image` is progressive or non-interleaved. `scan_offset` is where its entropy-coded data starts."""
    first_scan = _SCAN_HEADER.search(data, max(scan_offset - _MAX_SCAN_HEADER_BYTES, 0), scan_offset)
    return not first_scan or first_scan[0][4] != len(image.getbands()) or "progressive" in image.info


def check_scan_count(data: bytes, scan_offset: int) -> None:
    """Raise ImageError above `MAX_SCAN_COUNT`. Each scan is a pass over the image, so thousands would take hours."""
    if next(itertools.islice(_SCAN_HEADER.finditer(data, scan_offset), MAX_SCAN_COUNT - 1, None), None):
        raise ImageError("too_large", f"The JPEG exceeds the limit of {MAX_SCAN_COUNT} scans. Re-encode it.")


def lacks_only_end_marker(data: bytes) -> bool:
    """Whether a JPEG with no EOI marker is otherwise complete, so that appended bytes do not change its pixels."""
    if data.endswith(END_MARKER):
        return False
    data = data.rstrip(b"\xff")  # a trailing 0xFF would combine with the padding into a marker
    image = LargeJpegImageFile(file := io.BytesIO(data))
    scans = [match[0] for match in _SCAN_HEADER.finditer(data, max(file.tell() - _MAX_SCAN_HEADER_BYTES, 0))]
    complete_coefficient_count = sum(scan[4] * (scan[-2] - scan[-3] + 1) for scan in scans if scan[-1] & 15 == 0)
    if complete_coefficient_count < 64 * len(image.getbands()):
        return False
    # libjpeg reads zeros after EOI, so the padding must be nonzero. The RST markers detect a file that was truncated
    # immediately before one.
    padding = bytes(range(0xAA, 0, -1)) * 6
    suffix = b"".join(padding + bytes([0xFF, 0xD0 + index]) for index in range(8)) + padding
    try:
        return _hash_pixels(data + END_MARKER) == _hash_pixels(data + suffix + END_MARKER)
    except OSError:
        return False


def _hash_pixels(data: bytes) -> int:
    image = LargeJpegImageFile(io.BytesIO(data))
    # A progressive file's last scan contains high-frequency coefficients, which a reduced decode discards.
    if "progressive" not in image.info:
        image.draft(None, (512, 512))
    return hash(image.tobytes())

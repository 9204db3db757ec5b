"""The fast path for 8-bit JPEGs with 1 or 3 components, no EXIF rotation and no libjpeg warnings.

Pillow parses headers in Python and copies pixels while it holds the GIL. This path uses simplejpeg, which also wraps
libjpeg-turbo. Every other file falls back to Pillow, which also reports the error for a corrupt one.
"""

import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_SEGMENT_HEADER = struct.Struct(">BBH")  # 0xFF, marker, length
_FRAME_HEADER = struct.Struct(">BHHB")  # sample precision, height, width, component count
_MAX_SEGMENT_COUNT = 300  # an ICC profile may span 255 segments
_BASELINE, _PROGRESSIVE, _START_OF_SCAN, _APP1 = 0xC0, 0xC2, 0xDA, 0xE1
_SKIPPED_MARKERS = frozenset([0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)]) - {_APP1}  # DHT, DQT, DRI, COM and APPn
_EXIF_SIGNATURE = b"Exif\0\0"
_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
_ORIENTATION_TAG, _SHORT_TYPE = 0x0112, 3
_XMP_ROTATION = re.compile(rb'tiff:Orientation(?:="|>)[2-8]')


class JpegHeader(NamedTuple):
    width: int
    height: int
    scan_offset: int  # the offset of the first scan's entropy-coded data
    is_multi_scan: bool


def parse_fast_path_header(data: bytes) -> JpegHeader | None:
    """Parse the segments before the first scan. Returns None unless `data` is a JPEG that the fast path supports."""
    if not data.startswith(b"\xff\xd8"):
        return None
    offset, frame, is_progressive, has_exif = 2, None, False, False
    try:
        for _ in range(_MAX_SEGMENT_COUNT):
            prefix, marker, length = _SEGMENT_HEADER.unpack_from(data, offset)
            payload_offset, offset = offset + 4, offset + 2 + length
            if prefix != 0xFF or length < 2:
                return None
            if marker in _SKIPPED_MARKERS:
                continue
            if _BASELINE <= marker <= _PROGRESSIVE and frame is None:
                frame, is_progressive = _FRAME_HEADER.unpack_from(data, payload_offset), marker == _PROGRESSIVE
            elif marker == _START_OF_SCAN and frame:
                bit_depth, height, width, component_count = frame
                if bit_depth != 8 or component_count not in (1, 3) or not width * height:
                    return None
                return JpegHeader(width, height, offset, is_progressive or data[payload_offset] != component_count)
            elif marker != _APP1:
                return None
            elif data.startswith(_EXIF_SIGNATURE, payload_offset):
                if has_exif or not _has_default_orientation(data[payload_offset + len(_EXIF_SIGNATURE) : offset]):
                    return None
                has_exif = True
            elif _XMP_ROTATION.search(data, payload_offset, offset):
                return None
    except (struct.error, IndexError):  # the header is truncated
        pass
    return None


def _has_default_orientation(tiff: bytes) -> bool:
    """Whether the first IFD of an EXIF segment has orientation 1, or no orientation tag."""
    byte_order = _BYTE_ORDERS.get(tiff[:4])
    if byte_order is None:
        return False
    (ifd_offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
    (entry_count,) = struct.unpack_from(byte_order + "H", tiff, ifd_offset)
    entries = struct.iter_unpack(byte_order + "HHIH2x", tiff[ifd_offset + 2 : ifd_offset + 2 + 12 * entry_count])
    return all(entry[1:] == (_SHORT_TYPE, 1, 1) for entry in entries if entry[0] == _ORIENTATION_TAG)


def decode_with_simplejpeg(data: bytes, width: int, height: int, buffer: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
    """Decode to RGB in `buffer`, at the DCT scale that gives `width` x `height`. Returns None on a libjpeg warning."""
    try:
        pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(data, min_width=width, min_height=height, buffer=buffer)
    except (ValueError, MemoryError):
        return None
    return pixels if pixels.shape == (height, width, 3) else None

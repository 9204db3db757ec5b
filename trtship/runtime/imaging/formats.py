"""Detects an encoded image's format from its signature, and decodes it with Pillow within resource limits."""

import importlib
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from PIL import ExifTags, Image

from trtship.errors import ImageError, summarize_exception
from trtship.runtime.imaging import jpeg

MAX_BYTES = 256 << 20
MAX_PIXELS = 120_000_000
MAX_JPEG_PIXELS = 220_000_000  # phone cameras write 200-megapixel JPEGs
MAX_DIMENSION = 65_535  # the limit of the JPEG format
SIGNATURE_BYTES = 64

_MAX_READ_COUNT = 2_000_000
_MAX_ASCII_PPM_BYTES = 16 << 20  # Pillow parses ASCII PPM files in Python, which is slow

# Each format's signature, plugin module and reader class. `Image.open` is avoided because it imports every plugin, and
# would pass untrusted input to readers such as Ghostscript.
_FORMATS = {
    "JPEG": (rb"\xff\xd8\xff", jpeg.__name__, "LargeJpegImageFile"),
    "PNG": (rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin", "PngImageFile"),
    "WebP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin", "WebPImageFile"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin", "GifImageFile"),
    "AVIF": (rb"....ftyp(avi[fs]|m[is]f1(....){1,8}?avi[fs])", "PIL.AvifImagePlugin", "AvifImageFile"),
    "HEIC": (rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)", "pi_heif", "HeifImageFile"),
    "BMP": (rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "PIL.BmpImagePlugin", "BmpImageFile"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "PIL.TiffImagePlugin", "TiffImageFile"),
    "ICO": (rb"\0\0\x01\0[^\0]\0", "PIL.IcoImagePlugin", "IcoFile"),
    "JPEG 2000": (rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ", "PIL.Jpeg2KImagePlugin", "Jpeg2KImageFile"),
    "PPM": (rb"P[1-6]\s+[\d#]", "PIL.PpmImagePlugin", "PpmImageFile"),
}
_SIGNATURES = {name: re.compile(signature, re.DOTALL) for name, (signature, _, _) in _FORMATS.items()}
_PNG_EXIF_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def detect_format(prefix: bytes) -> str | None:
    """Return the name of the image format whose signature matches `prefix`. `SIGNATURE_BYTES` bytes are sufficient."""
    return next((name for name, signature in _SIGNATURES.items() if signature.match(prefix)), None)


def read_file(path: str | os.PathLike[str]) -> bytes:
    """Read an image file. Raises ImageError if it is unreadable or larger than `MAX_BYTES`."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 - constructing a Path takes as long as the read
            byte_count = os.fstat(file.fileno()).st_size
            check_byte_count(byte_count)
            return file.read(byte_count or MAX_BYTES + 1)  # a pipe reports size 0, and may be unbounded
    except (OSError, ValueError) as error:
        raise create_unreadable_error(path, error) from None


def create_unreadable_error(path: object, error: Exception) -> ImageError:
    return ImageError("unreadable", f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.")


def check_byte_count(byte_count: int) -> None:
    """Raise ImageError if a file of `byte_count` bytes exceeds `MAX_BYTES`."""
    if byte_count > MAX_BYTES:
        raise ImageError(
            "too_large", f"The file exceeds the limit of {MAX_BYTES >> 20} MiB. Downscale or compress the image."
        )


def check_dimensions(width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    """Raise ImageError if the image is empty, or exceeds `max_pixels` or `MAX_DIMENSION`."""
    if width * height > max_pixels or max(width, height) > MAX_DIMENSION:
        raise _create_too_large_error(f"The {width}x{height} image", max_pixels)
    if width * height == 0:
        raise ImageError("bad_input", f"The image is empty: {width}x{height} pixels. Check its source.")


class _ReadLimitedBuffer(io.BytesIO):
    """Limits `read` calls. Pillow parses headers in Python, so many empty chunks would hold the GIL for minutes."""

    _read_count = 0

    def read(self, size: int | None = -1, /) -> bytes:
        self._read_count += 1
        if self._read_count > _MAX_READ_COUNT:
            raise ImageError(
                "too_large",
                f"Decoding exceeded the limit of {_MAX_READ_COUNT:,} reads (too many chunks). "
                "Re-encode the image as PNG or JPEG.",
            )
        return super().read(size)


class EncodedImage:
    """An image whose header has been parsed and validated, and whose pixels are decoded only by `decode`."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        check_byte_count(memoryview(data).nbytes)
        self._data = data = bytes(data)
        self._format_name = format_name = detect_format(data)
        if format_name is None:
            raise ImageError("not_an_image", f"The input is not an image. Supported formats: {', '.join(_FORMATS)}.")
        # libwebp's error does not distinguish a truncated file from a corrupt one.
        if format_name == "WebP" and len(data) < int.from_bytes(data[4:8], "little") + 7:
            raise _create_decode_error("truncated", "the file is shorter than the size in its RIFF header")
        if data[:2] in (b"P1", b"P2", b"P3") and len(data) > _MAX_ASCII_PPM_BYTES:
            raise ImageError(
                "too_large",
                f"The ASCII PPM file exceeds the limit of {_MAX_ASCII_PPM_BYTES >> 20} MiB. Re-encode it as PNG.",
            )
        file, reader_class = _ReadLimitedBuffer(data), _import_reader_class(format_name)
        with translate_decode_errors():
            # `IcoImageFile` decodes on opening, so `IcoFile` is used instead. Its frame 0 is the largest.
            self._image: Image.Image = reader_class(file).frame(0) if format_name == "ICO" else reader_class(file)
        self.size: tuple[int, int] = self._image.size
        check_dimensions(self.size[0], self.size[1], MAX_JPEG_PIXELS if format_name == "JPEG" else MAX_PIXELS)
        if format_name == "AVIF":
            _override_avif_pixel_limit(self._image)
        self._scale_denominator = 1
        self._is_multi_scan = format_name == "JPEG" and jpeg.has_multiple_scans(data, file.tell(), self._image)
        if self._is_multi_scan:
            jpeg.check_scan_count(data, file.tell())

    def set_scale_denominator(self, denominator: int) -> None:
        """Make a JPEG decode at 1/`denominator` scale (1, 2, 4 or 8). Other formats are not affected."""
        if denominator > 1 and self._format_name == "JPEG":
            self._scale_denominator = denominator
            self._image.draft(None, (self.size[0] // denominator, self.size[1] // denominator))

    @property
    def is_downscaled(self) -> bool:
        return self._format_name == "JPEG" and self._image.size != self.size

    @property
    def buffered_pixel_count(self) -> int:
        """The number of pixels in memory during decoding. A multi-scan JPEG is buffered at full resolution."""
        width, height = self.size if self._is_multi_scan else self._image.size
        return width * height

    def get_oriented_size(self) -> tuple[int, int]:
        """Return the full-resolution (width, height) after EXIF orientation."""
        # Pillow's TIFF reader has already applied the orientation to `size`. Its PNG reader decodes all pixels to
        # search for trailing EXIF chunks, so a PNG without an EXIF marker is not queried.
        skip_exif = self._format_name == "TIFF" or (
            self._format_name == "PNG" and not any(map(self._data.__contains__, _PNG_EXIF_MARKERS))
        )
        is_transposed = not skip_exif and _read_exif_orientation(self._image) >= 5
        return self.size[::-1] if is_transposed else self.size

    def decode(self) -> Image.Image:
        """Decode the pixels and apply the EXIF orientation. The Pillow mode is not converted."""
        image = self._image
        try:
            with translate_decode_errors():
                _rescale_png_transparency_key(image)
                return apply_exif_orientation(image)
        except ImageError as error:
            if (self._format_name, error.kind) != ("JPEG", "truncated") or not jpeg.lacks_only_end_marker(self._data):
                raise
        terminated = EncodedImage(self._data + jpeg.END_MARKER)
        terminated.set_scale_denominator(self._scale_denominator)
        return terminated.decode()


def apply_exif_orientation(image: Image.Image) -> Image.Image:
    image.load()  # a PNG's EXIF chunk may follow its pixel data
    transpose = _EXIF_TRANSPOSES.get(_read_exif_orientation(image))
    return image if transpose is None else image.transpose(transpose)


@contextmanager
def translate_decode_errors() -> Iterator[None]:
    """Convert any exception in the block to an ImageError of kind too_large, truncated or corrupt."""
    try:
        yield
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _create_too_large_error("The image", MAX_PIXELS) from None
    except MemoryError:
        raise ImageError("too_large", "Out of memory while decoding the image. Downscale it.") from None
    except Exception as error:  # Pillow's readers raise many exception types on corrupt data
        kind = "truncated" if "truncated" in str(error).lower() else "corrupt"
        raise _create_decode_error(kind, summarize_exception(error)) from None


def _import_reader_class(format_name: str) -> Any:
    _, module_name, class_name = _FORMATS[format_name]
    try:
        return getattr(importlib.import_module(module_name), class_name)
    except ModuleNotFoundError:  # HTTP clients see this message, so it omits trtship's installation source
        raise ImageError(
            "unsupported", "The image is HEIC, which requires the heic extra. Run: pip install pi-heif"
        ) from None


def _override_avif_pixel_limit(image: Any) -> None:
    """Make the AVIF decoder of `image` enforce `MAX_PIXELS`.

    Pillow 13 limits AVIF to half of `Image.MAX_IMAGE_PIXELS`, and so reports a 48-megapixel image as corrupt. That
    process-wide variable is the only public setting, so this wraps the private `_decoder`. Older versions of Pillow
    pass no limit to `get_frame`.
    """
    get_frame = image._decoder.get_frame
    image._decoder = SimpleNamespace(get_frame=lambda index, *limit: get_frame(index, *[MAX_PIXELS] * len(limit)))


def _read_exif_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # browsers display an image with corrupt metadata, so it must get a prediction too
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _EXIF_TRANSPOSES:
            return int(orientation)
    return 1


def _rescale_png_transparency_key(image: Any) -> None:
    """Rescale a PNG's tRNS colour key to 8 bits. Pillow rescales the pixels, but not the key."""
    if image.format == "PNG" and image.tile and (key := image.info.get("transparency")) is not None:
        raw_mode = image.tile[0].args
        if raw_mode == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)
        elif max_value := {"L;2": 3, "L;4": 15}.get(raw_mode):
            image.info["transparency"] = key * 255 // max_value if key <= max_value else key


def _create_decode_error(kind: str, reason: str) -> ImageError:
    return ImageError(kind, f"The image is {kind} ({reason}). Download or copy it again.")


def _create_too_large_error(subject: str, max_pixels: int) -> ImageError:
    return ImageError(
        "too_large",
        f"{subject} exceeds the limit of {max_pixels:,} pixels, or of {MAX_DIMENSION:,} in width or height. "
        "Downscale it.",
    )

"""The JPEG fast path must give the same pixels and the same errors as Pillow."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.synthetic_images import create_noise, create_scene, encode_image
from trtship import ImageError
from trtship.runtime import decode_image
from trtship.runtime.imaging import decoding
from trtship.runtime.imaging.decoding import Decoder
from trtship.runtime.imaging.formats import EncodedImage
from trtship.runtime.imaging.jpeg_fast_path import parse_fast_path_header


def run_decoder(data, scale_denominator=1):
    """Returns an array from the fast path, and a PIL image from the fallback."""
    decoder = Decoder([])
    decoder._select_scale_denominator = lambda *_: scale_denominator
    return decoder.decode(lambda decoded: decoded.pixels, data)


def create_exif(orientation, byte_order="<"):
    exif = Image.Exif()
    exif.endian, exif[ExifTags.Base.Make], exif[ExifTags.Base.Orientation] = byte_order, "maker", orientation
    return exif


@given(
    size=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    is_greyscale=st.booleans(),
    denominator=st.sampled_from([1, 2, 4, 8]),
    options=st.fixed_dictionaries({"progressive": st.booleans(), "subsampling": st.integers(0, 2)}),
)
def test_fast_path_matches_pillow_pixels(size, is_greyscale, denominator, options):
    denominator = denominator if min(size) >= 3 * denominator else 1
    data = encode_image(create_noise(0, *size)[..., 0] if is_greyscale else create_noise(0, *size), "JPEG", **options)
    (encoded := EncodedImage(data)).set_scale_denominator(denominator)
    actual = run_decoder(data, denominator)
    assert isinstance(actual, np.ndarray)
    np.testing.assert_array_equal(actual, encoded.decode().convert("RGB"))


@pytest.mark.parametrize(
    "metadata",
    [
        {"exif": create_exif(1)},
        {"exif": create_exif(1, ">")},
        {"xmp": b'<x tiff:Orientation="1"/>'},
        {"icc_profile": bytes(200_000), "comment": "text", "restart_marker_rows": 1},
    ],
    ids=lambda metadata: next(iter(metadata)),
)
def test_fast_path_accepts_common_metadata(metadata, monkeypatch):
    data = encode_image(create_scene(0), "JPEG", **metadata)
    monkeypatch.delattr(decoding, "EncodedImage")
    np.testing.assert_array_equal(run_decoder(data), decode_image(data))


@pytest.mark.parametrize("orientation", range(2, 9))
def test_rotated_jpeg_falls_back_to_pillow(orientation):
    exif_cases = ({"exif": create_exif(orientation, byte_order)} for byte_order in "<>")
    xmp_cases = ({"xmp": pattern % orientation} for pattern in (b'tiff:Orientation="%d"', b"<tiff:Orientation>%d<"))
    for metadata in (*exif_cases, *xmp_cases):
        data = encode_image(create_scene(0), "JPEG", **metadata)
        assert parse_fast_path_header(data) is None
        np.testing.assert_array_equal(run_decoder(data), decode_image(data))


def test_unsupported_files_fall_back_to_pillow():
    jpeg, tables = encode_image(create_scene(0), "JPEG"), encode_image(create_scene(0), "JPEG", streamtype=1)
    Image.new("CMYK", (8, 8)).save(cmyk := io.BytesIO(), "JPEG")
    for data in (jpeg[:-2], jpeg[:-100] + jpeg[-2:], tables + jpeg, cmyk.getvalue(), encode_image(create_scene(0))):
        assert isinstance(run_decoder(data), Image.Image)


def test_fast_path_checks_limits_before_decoding():
    data = encode_image(create_scene(0), "JPEG", progressive=True)
    last_scan, size_offset = data[data.rindex(b"\xff\xda") : -2], data.index(b"\xff\xc2") + 5
    with pytest.raises(ImageError, match="limit of 100 scans"):
        run_decoder(data[:-2] + last_scan * 100 + data[-2:])
    with pytest.raises(ImageError, match="limit of 220,000,000 pixels"):
        run_decoder(data[:size_offset] + (20_000).to_bytes(2) * 2 + data[size_offset + 4 :])


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=500)
@given(
    mutations=st.dictionaries(st.integers(0, 800), st.integers(0, 255), max_size=3),
    length=st.integers(0, 4000),
    orientation=st.sampled_from([1, 6]),
    progressive=st.booleans(),
)
def test_fast_path_matches_pillow_on_corrupt_files(mutations, length, orientation, progressive):
    original = encode_image(create_scene(0, 48, 32), "JPEG", exif=create_exif(orientation), progressive=progressive)
    data = bytes(mutations.get(offset, byte) for offset, byte in enumerate(original))[:length]

    def get_outcome(decode):
        try:
            pixels = np.asarray(decode(data))
        except ImageError as error:
            return error.kind, error.message
        return pixels.shape, pixels.tobytes()

    assert get_outcome(run_decoder) == get_outcome(decode_image)

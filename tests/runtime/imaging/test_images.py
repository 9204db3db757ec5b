import io
import json
import sys

import numpy as np
import png
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from tests.synthetic_images import create_noise, create_scene, encode_image
from trtship import ImageError
from trtship.runtime import decode_image
from trtship.runtime.imaging.formats import MAX_BYTES, EncodedImage
from trtship.runtime.imaging.images import load_rgb_image

FORMAT_NAMES = ["JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF", "ICO", "JPEG2000", "PPM"]
ENCODED_SAMPLES = {format_name: encode_image(create_scene(0, 64, 64), format_name) for format_name in FORMAT_NAMES}


def compute_mean_absolute_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual.astype(int) - expected).mean()


def load_array(path):
    return np.asarray(load_rgb_image(path))


@pytest.mark.parametrize("format_name", FORMAT_NAMES)
def test_load_detects_format_from_signature(format_name, tmp_path):
    (tmp_path / "a.txt").write_bytes(ENCODED_SAMPLES[format_name])
    assert compute_mean_absolute_error(load_array(tmp_path / "a.txt"), create_scene(0, 64, 64)) < 6


def test_decode_heic_reports_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(ImageError, match=r"is HEIC.*heic extra.*pi-heif") as raised:
        decode_image(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    assert raised.value.kind == "unsupported"


@pytest.mark.parametrize("format_name", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_decode_applies_exif_orientation(orientation, format_name):
    expected, exif = create_noise(0, 6, 4), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = expected.swapaxes(0, 1) if orientation > 4 else expected
    stored = stored[:: -1 if orientation in (3, 4, 6, 7) else 1, :: -1 if orientation in (2, 3, 7, 8) else 1]
    data = encode_image(stored, format_name, exif=exif)
    np.testing.assert_array_equal(decode_image(data), expected)
    np.testing.assert_array_equal(load_rgb_image(Image.open(io.BytesIO(data))), expected)
    assert EncodedImage(data).get_oriented_size() == (6, 4)


@pytest.mark.parametrize("format_name", ["JPEG", "PNG", "WEBP"])
def test_decode_ignores_corrupt_exif(format_name):
    data = encode_image(create_scene(0), format_name, exif=b"Exif\0\0not a TIFF header")
    assert compute_mean_absolute_error(decode_image(data), create_scene(0)) < 6


def test_decode_composites_alpha_on_white():
    assert decode_image(encode_image(np.zeros((1, 1, 4), np.uint8))).tolist() == [[[255, 255, 255]]]


@pytest.mark.parametrize(("bit_depth", "channels"), [(2, 1), (4, 1), (8, 1), (16, 1), (8, 3), (16, 3)])
def test_decode_maps_png_transparency_key_to_white(bit_depth, channels):
    key = 2**bit_depth // 3
    png_writer = png.Writer(2, 1, greyscale=channels == 1, bitdepth=bit_depth, transparent=(key,) * channels)
    png_writer.write(file := io.BytesIO(), [[key] * channels + [0] * channels])
    assert decode_image(file.getvalue()).tolist() == [[[255] * 3, [0] * 3]]


def test_decode_rescales_16_bit_greyscale():
    assert decode_image(encode_image(np.full((1, 1), 0x8000, np.uint16))).tolist() == [[[128, 128, 128]]]


def test_decode_rescales_unit_range_floats():
    assert decode_image(encode_image(np.array([[0, 0.5, 1]], np.float32), "TIFF"))[0, :, 0].tolist() == [0, 128, 255]
    assert decode_image(encode_image(np.array([[np.nan, 1]], np.float32), "TIFF"))[0, :, 0].tolist() == [0, 255]


def test_decode_preserves_8_bit_range_in_int32_except_for_ppm():
    assert decode_image(encode_image(np.array([[0, 200]], np.int32), "TIFF"))[0, :, 0].tolist() == [0, 200]
    assert decode_image(b"P5 1 1 65535 \0\xc8").tolist() == [[[0, 0, 0]]]


def test_decode_overrides_pillow_avif_pixel_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 64 * 64)
    assert decode_image(ENCODED_SAMPLES["AVIF"]).shape == (64, 64, 3)


@pytest.mark.parametrize("orientation", [None, 6])
def test_get_oriented_size_does_not_decode_png(orientation):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    data = encode_image(create_noise(0, 60, 40), **({"exif": exif} if orientation else {}))
    encoded = EncodedImage(data)
    assert encoded.get_oriented_size() == decode_image(data).shape[1::-1]
    assert encoded._image.tile  # Pillow clears `tile` when it decodes


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format_name", FORMAT_NAMES)
@given(mutations=st.dictionaries(st.integers(0, 400), st.integers(0, 255), max_size=4), length_ratio=st.floats(0, 2))
def test_decode_of_corrupt_file_returns_pixels_or_raises_image_error(format_name, mutations, length_ratio):
    data = bytes(mutations.get(offset, byte) for offset, byte in enumerate(ENCODED_SAMPLES[format_name]))
    try:
        pixels = decode_image(data[: round(length_ratio * len(data))])
    except ImageError as error:
        assert error.kind in ("not_an_image", "truncated", "corrupt", "too_large")
    else:
        assert pixels.dtype == np.uint8 and pixels.shape[2] == 3


@pytest.mark.real_data
@pytest.mark.filterwarnings("error")
def test_load_handles_edge_case_corpus(data):
    directory = data / "odd_images/generated"
    error_kinds = {"partial": "truncated", "error": "not_an_image", "too_large": "too_large"}
    for name, case in json.loads((directory / "manifest.json").read_text()).items():
        if case["expect"] == "image":
            expected = np.asarray(Image.open(directory / case["ref"]).convert("RGB"))
            assert compute_mean_absolute_error(load_array(directory / name), expected) < 6, name
        else:
            with pytest.raises(ImageError) as raised:
                load_rgb_image(directory / name)
            assert raised.value.kind == error_kinds[case["expect"]], name


@pytest.mark.real_data
def test_load_matches_pypng_on_pngsuite(data):
    paths = sorted(data.glob("odd_images/pngsuite/*.png"))
    assert len(paths) > 100
    for path in paths:
        width, height, rows, metadata = png.Reader(bytes=path.read_bytes()).asDirect()
        values = np.array(list(rows)).reshape(height, width, -1) / (2 ** metadata["bitdepth"] - 1)
        colour, alpha = (values[..., :-1], values[..., -1:]) if metadata["alpha"] else (values, 1)
        expected = 255 * (colour * alpha + 1 - alpha)
        tolerance = 2 if metadata["bitdepth"] > 5 else 9  # PyPNG discards the bits that sBIT marks as insignificant
        assert np.abs(load_array(path) - expected).max() < tolerance, path.name


@pytest.mark.real_data
def test_load_gives_same_image_for_all_exif_orientations(data):
    expected, *variants = map(load_array, sorted(data.glob("odd_images/exif*/*.jpg")))
    assert len(variants) == 7 and all(compute_mean_absolute_error(variant, expected) < 4 for variant in variants)


@pytest.mark.parametrize(
    ("image", "expected_kind"),
    [
        (b"", "not_an_image"),
        (b"<!doctype html>", "not_an_image"),
        (encode_image(create_noise(0, 64, 64), "JPEG")[:1500], "truncated"),
        (encode_image(Image.new("1", (12_000, 12_000))), "too_large"),
        (encode_image(Image.new("1", (1, 70_000))), "too_large"),
        (encode_image(create_noise(0, 64, 64), "WEBP")[:1500], "truncated"),
        (encode_image(create_noise(0, 64, 64))[:1500], "truncated"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(64)), "corrupt"),
        (b"BMW is a maker of cars, and not a bitmap", "not_an_image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "not_an_image"),
        (np.zeros(MAX_BYTES + 1, np.uint8).data, "too_large"),
        (b"\xff\xd8\xff" + bytes(8 << 20), "too_large"),
        (b"P2 4000 4000 255" + b" 0" * 16_000_000, "too_large"),
        ("/dev/zero", "too_large"),
        ("nul\0.jpg", "unreadable"),
        ("no/such/file.jpg", "unreadable"),
        (np.zeros((8, 8, 3), np.float32), "bad_input"),
        (np.zeros((3, 8, 8), np.uint8), "bad_input"),
        (np.zeros((0, 8, 3), np.uint8), "bad_input"),
        (None, "bad_input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("error")
def test_load_reports_error_kind_of_invalid_input(image, expected_kind):
    with pytest.raises(ImageError) as raised:
        load_rgb_image(image)
    assert raised.value.kind == expected_kind

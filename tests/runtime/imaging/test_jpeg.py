import numpy as np
import pytest
from PIL import Image

from tests.synthetic_images import create_noise, create_scene, encode_image
from trtship import ImageError
from trtship.runtime import decode_image
from trtship.runtime.imaging.formats import EncodedImage


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_decode_accepts_missing_end_marker_and_rejects_truncated_scan(options):
    data = encode_image(create_noise(0, 48, 48), "JPEG", **options)
    np.testing.assert_array_equal(decode_image(data[:-2]), decode_image(data))
    for length in range(700, len(data) - 2):
        with pytest.raises(ImageError) as raised:
            decode_image(data[:length])
        assert raised.value.kind == "truncated", length


def test_scan_limit_is_checked_before_decoding():
    data = encode_image(create_scene(0), "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match="limit of 100 scans"):
        EncodedImage(data[:-2] + last_scan * 100 + data[-2:])


@pytest.mark.filterwarnings("error")
def test_pixel_limit_accepts_200_megapixels():
    data = encode_image(create_scene(0), "JPEG")
    size_offset = data.index(b"\xff\xc0") + 5

    def open_with_header_size(width, height):
        return EncodedImage(data[:size_offset] + height.to_bytes(2) + width.to_bytes(2) + data[size_offset + 4 :])

    encoded = open_with_header_size(16_320, 12_240)
    encoded.set_scale_denominator(8)
    assert (encoded.size, encoded.decode().size) == ((16_320, 12_240), (2040, 1530))
    with pytest.raises(ImageError, match="20000x12240 image exceeds the limit of 220,000,000 pixels"):
        open_with_header_size(20_000, 12_240)


def test_decode_above_pillow_pixel_limit_gives_same_pixels(monkeypatch):
    data = encode_image(create_scene(0), "JPEG", progressive=True)
    expected = decode_image(data)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    np.testing.assert_array_equal(decode_image(data), expected)

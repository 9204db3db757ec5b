"""Preprocessing for non-square, single-channel, BGR and top-left input specs, against independent implementations."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image
from timm.data.transforms import ResizeKeepRatio
from torchvision.transforms import CenterCrop, Resize

from trtship.bundle import InputSpec
from trtship.runtime.imaging.decoding import decode_for_network
from trtship.runtime.imaging.preprocessing import (
    compute_resize_transform,
    create_input_tensor,
    get_rectangular_shapes,
    resize_image,
    trim_letterbox,
)

IMAGE_SHAPES = [(90, 140), (140, 90), (31, 23), (1, 200), (200, 1)]
CHANNEL_FIELDS = {
    "rgb": {},
    "bgr": {"channel_order": "bgr"},
    "luma": {"channels": 1, "mean": (0.4,), "std": (0.3,)},
    "luma ignores bgr": {"channels": 1, "channel_order": "bgr", "mean": (0.4,), "std": (0.3,)},
}


def create_noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def convert_channels(pixels, channels):
    if channels.startswith("luma"):
        return Image.fromarray(pixels).convert("L")
    return Image.fromarray(pixels[..., ::-1] if channels == "bgr" else pixels)


@pytest.mark.parametrize("channels", CHANNEL_FIELDS)
@pytest.mark.parametrize("pad_align", ["center", "top-left"])
def test_letterbox_matches_opencv(channels, pad_align):
    input_spec = InputSpec(
        "letterbox", (48, 64), (48, 64), pad_value=7, pad_align=pad_align, **CHANNEL_FIELDS[channels]
    )
    for height, width in IMAGE_SHAPES:
        pixels, scale = create_noise(height, width), min(48 / height, 64 / width)
        new_height, new_width = max(round(height * scale), 1), max(round(width * scale), 1)
        top, left = ((48 - new_height) // 2, (64 - new_width) // 2) if pad_align == "center" else (0, 0)
        resized = cv2.resize(np.asarray(convert_channels(pixels, channels)), (new_width, new_height))
        expected = np.pad(
            np.atleast_3d(resized),
            [(top, 48 - top - new_height), (left, 64 - left - new_width), (0, 0)],
            constant_values=7,
        )
        actual, transform = resize_image(pixels, input_spec)
        np.testing.assert_array_equal(actual, expected, strict=True)
        box = np.array([[left, top, left + new_width, top + new_height]], np.float32)
        np.testing.assert_allclose(transform.to_original(box), [[0, 0, width, height]], atol=1e-3)


@pytest.mark.parametrize("channels", CHANNEL_FIELDS)
@pytest.mark.parametrize(
    ("resize", "resize_to", "reference_resize"),
    [
        ("squash", (48, 64), Resize((48, 64))),
        ("squash", (54, 73), Resize((54, 73))),
        ("crop", 70, Resize(70)),
        ("crop", (48, 64), ResizeKeepRatio((48, 64))),
        ("crop", (54, 73), ResizeKeepRatio((54, 73))),
    ],
)
def test_crop_and_squash_match_torchvision_and_timm(channels, resize, resize_to, reference_resize):
    input_spec = InputSpec(resize, (48, 64), resize_to, **CHANNEL_FIELDS[channels])
    for shape in IMAGE_SHAPES:
        pixels = create_noise(*shape)
        expected = np.atleast_3d(CenterCrop((48, 64))(reference_resize(convert_channels(pixels, channels))))
        actual, _ = resize_image(pixels, input_spec)
        assert actual.shape == input_spec.image_shape
        np.testing.assert_allclose(actual.astype(int), expected, atol=1)


def test_mean_and_std_are_in_the_network_channel_order():
    input_spec = InputSpec("squash", (2, 4), (2, 4), mean=(0.2, 0.0, 0.0), std=(0.5, 1.0, 1.0), channel_order="bgr")
    tensor = create_input_tensor(np.full((5, 5, 3), (255, 51, 153), np.uint8), input_spec)
    assert tensor.shape == (1, 3, 2, 4)
    np.testing.assert_allclose(tensor[0, :, 0, 0], [0.8, 0.2, 1.0], atol=1e-6)


@pytest.mark.parametrize("pad_align", ["center", "top-left"])
@pytest.mark.parametrize("shape", [(360, 640), (640, 420)])
def test_trimming_removes_only_padding(pad_align, shape):
    pixels = create_noise(*shape)
    letterbox, transform = resize_image(pixels, InputSpec("letterbox", 640, 640, pad_align=pad_align))
    trimmed, transform = trim_letterbox(letterbox, transform, get_rectangular_shapes(640, 32))
    assert trimmed.size < letterbox.size
    np.testing.assert_array_equal(transform.remove_padding(trimmed), pixels)


@pytest.mark.parametrize(
    ("resize", "expected_shape"), [("letterbox", (50, 38)), ("crop", (400, 300)), ("squash", (400, 300))]
)
def test_reduced_jpeg_decoding_oversamples_both_axes(resize, expected_shape):
    input_spec = InputSpec(resize, (32, 160), (32, 160))
    Image.fromarray(create_noise(400, 300)).save(jpeg := io.BytesIO(), "JPEG")
    pixels, size = decode_for_network(jpeg.getvalue(), input_spec)
    assert (pixels.shape[:2], size) == (expected_shape, (300, 400))
    assert pixels.shape[1] >= 1.5 * compute_resize_transform(*size, input_spec).resized_width

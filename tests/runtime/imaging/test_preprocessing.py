import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from tests.synthetic_images import create_noise
from trtship.bundle import InputSpec, Interpolation, Resize
from trtship.runtime.imaging.preprocessing import create_input_tensor, resize_image


def preprocess_with_torchvision(pixels, input_spec):
    size = input_spec.resize_to if input_spec.resize == Resize.CROP else (input_spec.resize_to, input_spec.resize_to)
    resized = transforms.Resize(size, transforms.InterpolationMode(input_spec.interpolation))(Image.fromarray(pixels))
    return transforms.ToTensor()(transforms.CenterCrop((input_spec.height, input_spec.width))(resized))


def compute_max_error(pixels, input_spec):
    """Returns the maximum difference from torchvision, in uint8 levels."""
    mean, std = (torch.tensor(values)[:, None, None] for values in (input_spec.mean, input_spec.std))
    actual = torch.from_numpy(create_input_tensor(pixels, input_spec)[0]) * std + mean
    return float((actual - preprocess_with_torchvision(pixels, input_spec)).abs().max() * 255)


@pytest.mark.parametrize("interpolation", Interpolation)
@pytest.mark.parametrize("resize_to", [235, 256])
def test_crop_matches_torchvision_on_high_frequency_stripes(interpolation, resize_to):
    y, x, channel = np.indices((576, 768, 3))
    stripes = (np.where(channel == 1, y, x) // (channel + 1) % 2 * 255).astype(np.uint8)
    assert compute_max_error(stripes, InputSpec(Resize.CROP, 224, resize_to, interpolation)) < 1.001


@given(
    width=st.integers(8, 900),
    height=st.integers(8, 900),
    margin=st.integers(0, 20),
    resize=st.sampled_from([Resize.CROP, Resize.SQUASH]),
)
def test_crop_and_squash_match_torchvision(width, height, margin, resize):
    assert compute_max_error(create_noise(0, width, height), InputSpec(resize, 48, 48 + margin)) < 1.001


@given(width=st.integers(1, 900), height=st.integers(1, 900))
def test_letterbox_centres_image_and_transform_inverts_it(width, height):
    input_spec = InputSpec.for_yolo(64)
    letterbox, transform = resize_image(np.zeros((height, width, 3), np.uint8), input_spec)
    rows, columns = np.nonzero(letterbox[..., 0] != input_spec.pad_value)
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    assert max(box[0, 2:] - box[0, :2]) == 64
    assert np.abs(box[0, :2] - (64 - box[0, 2:])).max() <= 1
    np.testing.assert_allclose(transform.to_original(box), [[0, 0, width, height]], atol=1e-3)


@pytest.mark.parametrize("pad_value", [0, 114, 255])
def test_letterbox_pads_with_pad_value(pad_value):
    input_spec = InputSpec(Resize.LETTERBOX, 64, 64, pad_value=pad_value)
    expected = np.full((64, 64, 3), pad_value, np.uint8)
    expected[16:48] = 7
    np.testing.assert_array_equal(resize_image(np.full((50, 100, 3), 7, np.uint8), input_spec)[0], expected)

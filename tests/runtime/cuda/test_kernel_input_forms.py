"""The preprocessing kernels against NumPy, for non-square, single-channel, BGR and top-left input specs."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest

from tests.runtime.cuda.scripted_network import create_model, create_pipeline, open_pipeline, preprocess_pixels
from tests.synthetic_images import create_noise
from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec
from trtship.runtime.cuda import pipeline as cuda_pipeline
from trtship.runtime.cuda.layouts import arrange_input
from trtship.runtime.cuda.memory import upload_constant
from trtship.runtime.imaging.preprocessing import build_normalization_lut, create_input_tensor
from trtship.runtime.pipelines.cascade import Cascade
from trtship.runtime.results import PredictOptions

pytestmark = pytest.mark.cuda

CHANNEL_FIELDS = {
    "rgb": {},
    "bgr": {"channel_order": "bgr"},
    "luma": {"channels": 1, "mean": (0.4,), "std": (0.3,)},
}
GEOMETRY_FIELDS = {
    "letterbox": {"resize": "letterbox", "size": (16, 24), "resize_to": (16, 24), "pad_value": 7},
    "top-left": {"resize": "letterbox", "size": (24, 16), "resize_to": (24, 16), "pad_align": "top-left"},
    "crop": {"resize": "crop", "size": (16, 24), "resize_to": (18, 27), "interpolation": "bicubic"},
    "squash": {"resize": "squash", "size": (24, 16), "resize_to": (24, 16)},
}
IMAGES = [create_noise(seed, *size) for seed, size in enumerate([(61, 23), (9, 14), (1, 40), (90, 70)])]


@pytest.fixture(autouse=True)
def resize_last_image_on_host(monkeypatch):
    monkeypatch.setattr(cuda_pipeline, "_MAX_UPLOADED_PIXELS", 90 * 70 - 1)


def create_input_spec(geometry, channels):
    return InputSpec(**GEOMETRY_FIELDS[geometry], **CHANNEL_FIELDS[channels])


def assert_inputs_match_numpy(network, images):
    input_spec = network.spec.preprocessing
    batch = np.concatenate([create_input_tensor(image, input_spec) for image in images])
    difference = np.abs(network.input[: len(images)].astype(np.float32) - arrange_input(batch, network.bindings))
    assert difference.max() < 1.2 * np.diff(build_normalization_lut(input_spec)).max()
    assert (difference > 0).mean() < 0.02


@pytest.mark.parametrize("layout", ["documented", "half", "hwc8", 2, 4])
@pytest.mark.parametrize("channels", CHANNEL_FIELDS)
@pytest.mark.parametrize("geometry", GEOMETRY_FIELDS)
def test_kernels_match_numpy(geometry, channels, layout):
    with open_pipeline(ModelSpec(("a", "b"), create_input_spec(geometry, channels)), layout) as (pipeline, network):
        batch = [preprocess_pixels(pipeline, image) for image in IMAGES]
        assert [image.resized for image in batch] == [False, False, False, True]
        pipeline.run_batch(batch, PredictOptions())
        assert_inputs_match_numpy(network, IMAGES)


@pytest.mark.parametrize("channels", ["bgr", "luma"])
def test_device_arrays_are_converted_to_network_channels(channels):
    model, (network,) = create_model(ModelSpec(("a", "b"), create_input_spec("letterbox", channels)))
    pixels = IMAGES[0]
    with model, network.stream.context, ExitStack() as owner:
        pointer = int(upload_constant(network.stream, pixels, owner))
        for view, bgr, expected in [
            (pixels, False, pixels),
            (pixels, True, pixels[..., ::-1]),
            (pixels[..., 0], False, pixels[..., [0, 0, 0]]),
        ]:
            interface = {**view.__array_interface__, "data": (pointer, False)}
            model.predict(SimpleNamespace(__cuda_array_interface__=interface), bgr=bgr)
            assert_inputs_match_numpy(network, [np.ascontiguousarray(expected)])


@pytest.mark.parametrize(("screen_channels", "detector_channels"), [("luma", "bgr"), ("bgr", "luma"), ("rgb", "bgr")])
def test_cascade_stages_get_their_own_input_forms(screen_channels, detector_channels):
    screen, (screen_network,) = create_pipeline(ModelSpec(("a", "b"), create_input_spec("crop", screen_channels)))
    head = DecodedBoxHead(boxes=8, boxes_last=True, objectness=False)
    detector_spec = ModelSpec(("a",), create_input_spec("top-left", detector_channels), head)
    detector, (detector_network,) = create_pipeline(detector_spec)
    with closing(Cascade(screen, detector, [0], 0.1, ("a",))) as cascade:
        screen_network.set_outputs([np.zeros((len(IMAGES), 2))])
        detector_network.set_outputs([np.zeros((len(IMAGES), 5, 8))])
        cascade.run_batch([preprocess_pixels(cascade, image) for image in IMAGES], PredictOptions())
        assert_inputs_match_numpy(screen_network, IMAGES)
        assert_inputs_match_numpy(detector_network, IMAGES)

"""The two optimizations that `exact=True` disables: reduced-size JPEG decoding and letterbox trimming."""

import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, load_from_string
from PIL import Image

import trtship
from tests import networks
from tests.synthetic_images import create_scene, encode_image
from trtship.bundle import Bundle, InputSpec, Resize
from trtship.evaluation.agreement import compute_agreement
from trtship.runtime import decode_image
from trtship.runtime.backends import openvino
from trtship.runtime.imaging.decoding import Decoder, preprocess_image
from trtship.runtime.imaging.images import get_image_size
from trtship.runtime.imaging.preprocessing import get_rectangular_shapes, resize_image, trim_letterbox

CROP_SPEC = InputSpec(Resize.CROP, 224, 256)
PAD_VALUE = InputSpec.for_yolo(320).pad_value


def decode_reduced(data, *input_specs):
    return Decoder(input_specs).decode(lambda image: image, data)


@pytest.mark.parametrize(
    ("size", "input_specs", "expected_size"),
    [
        ((768, 576), [CROP_SPEC], (768, 576)),
        ((1024, 768), [CROP_SPEC], (512, 384)),
        ((2000, 1601), [CROP_SPEC], (500, 401)),
        ((2000, 1601), [CROP_SPEC, InputSpec.for_yolo(640)], (1000, 801)),
        ((2000, 1601), [], (2000, 1601)),
        ((4000, 300), [CROP_SPEC], (4000, 300)),
    ],
)
def test_reduced_decode_keeps_oversampling_for_every_network(size, input_specs, expected_size):
    decoded = decode_reduced(encode_image(create_scene(0, *size), "JPEG"), *input_specs)
    assert (get_image_size(decoded.pixels), decoded.size) == (expected_size, size)


@pytest.mark.parametrize("end", [None, -2])
@pytest.mark.parametrize("orientation", [1, 3, 6])
@pytest.mark.parametrize("input_spec", [CROP_SPEC, InputSpec.for_yolo(128)], ids=["crop", "letterbox"])
def test_reduced_decode_matches_full_size_decode(input_spec, orientation, end):
    (exif := Image.Exif())[0x0112] = orientation
    data = encode_image(create_scene(0, 2003, 1601), "JPEG", exif=exif)[:end]
    full_size, decoded = decode_image(data), decode_reduced(data, input_spec)
    assert decoded.size == full_size.shape[1::-1] and get_image_size(decoded.pixels)[0] * 4 < decoded.size[0] + 4
    assert np.abs(preprocess_image(data, input_spec).astype(int) - resize_image(full_size, input_spec)[0]).mean() < 1


def test_reduced_decode_returns_boxes_in_original_coordinates(detector_bundle):
    data = encode_image(
        np.kron(create_scene(3, 96, 72), np.ones((16, 16, 1), np.uint8)), "JPEG", quality=100, subsampling=0
    )
    with (
        trtship.load(detector_bundle, precision="fp32") as default_model,
        trtship.load(detector_bundle, precision="fp32", exact=True) as exact_model,
    ):
        assert compute_agreement([exact_model.predict(data)], [default_model.predict(data)]) > 0.95
        assert exact_model.predict(data).to_dict() == exact_model.predict(decode_image(data)).to_dict()


@given(width=st.integers(1, 900), height=st.integers(1, 900))
def test_trim_letterbox_removes_only_stride_aligned_padding(width, height):
    square, transform = resize_image(np.zeros((height, width, 3), np.uint8), InputSpec.for_yolo(320))
    trimmed, trimmed_transform = trim_letterbox(square, transform, get_rectangular_shapes(320, 32))
    assert (trimmed != PAD_VALUE).sum() == (square != PAD_VALUE).sum()
    offsets = (transform.top - trimmed_transform.top, transform.left - trimmed_transform.left)
    assert all(length % 32 == 0 for length in (*offsets, *trimmed.shape[:2]))
    rows, columns = np.nonzero(trimmed[..., 0] != PAD_VALUE)
    box = np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]], np.float32)
    np.testing.assert_allclose(trimmed_transform.to_original(box), [[0, 0, width, height]], atol=1e-3)
    assert trimmed.size < square.size or min(width, height) / max(width, height) > 0.79


@pytest.fixture(scope="module")
def trimmable_bundle(tmp_path_factory):
    """A detector whose input is large enough for `get_rectangular_shapes` to trim a whole cell."""
    return trtship.convert(
        networks.create_detector(size=192), tmp_path_factory.mktemp("trimmable") / "b", size=192
    ).path


def test_trimmed_results_match_square_results_and_use_cache(trimmable_bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(openvino, "_MIN_TRIMMED_INPUT_SIZE", 192)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    images = [create_scene(seed, *size) for seed, size in enumerate([(192, 108), (108, 192), (192, 192)] * 4)]

    def predict_images(**options):
        with trtship.load(
            trimmable_bundle, backend="openvino", confidence=0, iou=1, max_detections=2000, **options
        ) as model:
            model.warm_up()
            results = list(model.stream(images))
            assert compute_agreement(results, map(model.predict, images)) > 0.9999
            return results

    exact, trimmed = predict_images(exact=True), predict_images()
    assert compute_agreement(exact, trimmed) < 0.9999 < compute_agreement(exact[2::3], trimmed[2::3])
    for square_result, trimmed_result in zip(exact, trimmed, strict=True):
        # With iou=1, every box has a counterpart. An offset of one cell would match boxes with uncorrelated scores.
        interior_indices = np.flatnonzero(
            (trimmed_result.xyxy[:, :2] > 16).all(axis=1) & (trimmed_result.xyxy[:, 2:] < 92).all(axis=1)
        )
        distances = np.abs(trimmed_result.xyxy[interior_indices, None] - square_result.xyxy).max(axis=2)
        assert np.median(distances.min(axis=1)) < 1
        matched_scores = square_result.confidence[distances.argmin(axis=1)]
        assert np.corrcoef(trimmed_result.confidence[interior_indices], matched_scores)[0, 1] > 0.8
    cache_files = sorted(Path(os.environ["XDG_CACHE_HOME"], "trtship").iterdir())
    assert cache_files[0].parent.stat().st_mode & 0o077 == 0
    cache_files[0].write_bytes(cache_files[0].read_bytes()[:-100] + bytes(100))
    modification_times = [file.stat().st_mtime_ns for file in cache_files[1:]]
    assert compute_agreement(trimmed, predict_images()) > 0.9999
    assert modification_times == [file.stat().st_mtime_ns for file in cache_files[1:]] != []


def test_trimming_is_disabled_for_small_input_or_global_operator(trimmable_bundle, monkeypatch):
    bundle = Bundle.open(trimmable_bundle)
    model = load_from_string(bundle.read("model.onnx"))

    def get_trimmed_shapes():
        return openvino.OpenVinoGraph(model.SerializeToString(), bundle.manifest.description, exact=False).shapes

    assert get_trimmed_shapes() == []
    monkeypatch.setattr(openvino, "_MIN_TRIMMED_INPUT_SIZE", 192)
    assert get_trimmed_shapes() == [(128, 192), (192, 128)]
    model.graph.node[0].input[0] = "centred"
    model.graph.node.insert(0, helper.make_node("Sub", ["images", "mean"], ["centred"]))
    model.graph.node.insert(0, helper.make_node("GlobalAveragePool", ["images"], ["mean"]))
    assert get_trimmed_shapes() == []

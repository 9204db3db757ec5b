"""The kernels against their NumPy counterparts, in every tensor layout."""

from contextlib import contextmanager

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from tests.networks import HEAD
from tests.runtime.cuda.scripted_network import MAX_BATCH, open_pipeline, preprocess_pixels
from tests.synthetic_images import create_noise
from trtship.bundle import DecodedBoxHead, DflHead, InputSpec, Interpolation, ModelSpec, RawHead, Resize
from trtship.errors import NonFiniteError
from trtship.runtime.cuda.layouts import arrange_input
from trtship.runtime.imaging.preprocessing import (
    ResizeTransform,
    build_normalization_lut,
    create_identity_transform,
    create_input_tensor,
    normalize_pixels,
)
from trtship.runtime.pipelines.interface import PreprocessedImage
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import PredictOptions

DFL_HEAD = DflHead((8, 16, 32), reg_max=5)
SQUARE_IMAGE = create_noise(0, 64, 64)
IMAGES = [SQUARE_IMAGE, create_noise(1, 101, 37), create_noise(2, 30, 77)]

pytestmark = pytest.mark.cuda


@contextmanager
def compare_with_numpy(head, class_count, size=64, layout="documented"):
    """Yields a function that runs outputs through the kernels and NumPy, and returns the results if they agree."""
    spec = ModelSpec(tuple(map(str, range(class_count))), InputSpec.for_yolo(size), head)
    postprocessor = Postprocessor(spec)

    def run_batch(outputs, **overrides):
        outputs, options = network.set_outputs(outputs), PredictOptions(**overrides)
        batch = [preprocess_pixels(pipeline, image) for image in IMAGES[: len(outputs[0])]]
        results = pipeline.run_batch(batch, options)
        expected_results = postprocessor.process_batch(outputs, [image.transform for image in batch], options)
        for result, expected in zip(results, expected_results, strict=True):
            assert type(result) is type(expected)
            if isinstance(result, NonFiniteError):
                continue
            assert result.candidates == expected.candidates
            for field in ("class_id", "confidence"):
                np.testing.assert_array_equal(getattr(result, field), getattr(expected, field), strict=True)
            np.testing.assert_allclose(result.xyxy, expected.xyxy, rtol=0, atol=1e-4 * isinstance(head, DflHead))
        return results

    with open_pipeline(spec, layout) as (pipeline, network):
        yield run_batch, list(spec.outputs.values())


@pytest.mark.parametrize(
    ("input_spec", "layout"),
    [
        *((InputSpec.for_yolo(64), layout) for layout in ("documented", "half", "hwc8", 2)),
        *((InputSpec(Resize.CROP, 56, 64), layout) for layout in ("documented", 2, 4)),
        *((replace(InputSpec.for_yolo(64), pad_value=pad_value), 2) for pad_value in (0, 255)),
        (InputSpec(Resize.CROP, 45, 48, Interpolation.BICUBIC), 3),
        (InputSpec(Resize.SQUASH, 40, 40, Interpolation.BICUBIC), "documented"),
    ],
    ids=lambda value: f"{value.resize}-{value.interpolation}" if isinstance(value, InputSpec) else None,
)
def test_preprocessing_matches_numpy(input_spec, layout):
    # The 2000x1500 image makes the upload buffer grow under an existing graph, and the host resizes the next one.
    sizes = [*np.random.default_rng(0).integers(2, 400, (12, 2)).tolist(), (1, 1), (2000, 20), (20, 2000)]
    sizes += [(2000, 1500), (2400, 1800), (64, 64), (128, 128)]
    images = [create_noise(seed, *size) for seed, size in enumerate(sizes)]
    max_step = np.diff(build_normalization_lut(input_spec)).max()
    with open_pipeline(ModelSpec(("a", "b"), input_spec), layout) as (pipeline, network):
        for start in range(0, len(images), MAX_BATCH):
            batch = images[start : start + MAX_BATCH]
            pipeline.run_batch([preprocess_pixels(pipeline, image) for image in batch], PredictOptions())
            for image, actual in zip(batch, network.input, strict=False):
                expected = arrange_input(create_input_tensor(image, input_spec), network.bindings)[0]
                difference = np.abs(actual.astype(np.float32) - expected)
                assert difference.max() < 1.2 * max_step, image.shape
                assert (difference > 0).mean() < 0.02, image.shape


@pytest.mark.parametrize("layout", ["half", 2])
@pytest.mark.parametrize("resize", [Resize.LETTERBOX, Resize.SQUASH])
def test_preprocessing_supports_non_square_input(resize, layout):
    input_spec, image = InputSpec(resize, (32, 64), (32, 64), pad_value=7), create_noise(0, 90, 50)
    if resize == Resize.LETTERBOX:
        transform, pixels = ResizeTransform(90, 50, 50, 28, 7, 2), np.full(input_spec.image_shape, 7, np.uint8)
        pixels[2:30, 7:57] = cv2.resize(image, (50, 28))
    else:
        transform = ResizeTransform(90, 50, 64, 32, 0, 0)
        pixels = np.asarray(Image.fromarray(image).resize((64, 32), Image.Resampling.BILINEAR))
    with open_pipeline(ModelSpec(("a", "b"), input_spec), layout) as (pipeline, network):
        pipeline.compute_raw_outputs([PreprocessedImage(image, transform, resized=False)] * 2)
        expected = arrange_input(normalize_pixels(np.stack([pixels] * 2), input_spec), network.bindings)
        max_step = np.diff(build_normalization_lut(input_spec)).max()
        np.testing.assert_allclose(network.input[:2], expected, atol=1.2 * max_step)


def test_classifier_results_follow_batch_order():
    with open_pipeline(ModelSpec(("a", "b", "c"), InputSpec(Resize.CROP, 8, 8))) as (pipeline, network):
        for expected in ([2, 0, 1], [1], [0, 1, 2]):
            network.set_outputs([np.eye(3)[expected]])
            results = pipeline.run_batch([preprocess_pixels(pipeline, SQUARE_IMAGE)] * len(expected), PredictOptions())
            assert [result.class_id[0] for result in results] == expected


def test_raw_tensors_are_not_overwritten_by_next_batch():
    spec = ModelSpec((), InputSpec(Resize.CROP, 8, 8), RawHead(((2, 3), (), (5,))))
    expected = [np.random.default_rng(0).random((3, *shape), np.float32) for shape in spec.outputs.values()]
    with open_pipeline(spec) as (pipeline, network):
        results = []
        for gain in (1, 0):
            network.set_outputs([gain * output for output in expected])
            results += pipeline.run_batch([preprocess_pixels(pipeline, SQUARE_IMAGE)] * 3, PredictOptions())
    for index, result in enumerate(results[:3]):
        assert result.to_dict() == {"tensors": [output[index].tolist() for output in expected]}


@pytest.mark.parametrize(
    ("head", "layout"),
    [(HEAD, "documented"), (HEAD, "hwc8"), *((DFL_HEAD, layout) for layout in ("documented", "hwc8", "hwc8-joined"))],
    ids=lambda value: getattr(value, "kind", None),
)
def test_grid_head_nms_matches_numpy_across_options(head, layout):
    rng = np.random.default_rng(1)
    with compare_with_numpy(head, class_count=6, size=160, layout=layout) as (run_batch, shapes):
        for count, overrides in (
            (1, {}),
            (3, {"confidence": 0.6, "iou": 0.2}),
            (3, {"confidence": 0.001, "iou": 0.6, "multi_label": True}),  # overflows the key buffer
            (2, {"confidence": 0.0, "max_detections": 2000, "multi_label": True}),
            (3, {"max_detections": 5}),
        ):
            results = run_batch([rng.normal(-1, 2, (count, *shape)) for shape in shapes], **overrides)
            assert all(len(result) > 0 for result in results)


@pytest.mark.parametrize("objectness", [False, True])
@pytest.mark.parametrize("boxes_last", [False, True])
def test_decoded_box_head_nms_matches_numpy(boxes_last, objectness):
    rows = np.random.default_rng(2).random((2, 1500, 4 + objectness + 3))
    rows[..., :4] *= [64, 64, 20, 20]
    with compare_with_numpy(DecodedBoxHead(1500, boxes_last, objectness), class_count=3) as (run_batch, _):
        for multi_label in (False, True):
            assert len(run_batch([rows.mT if boxes_last else rows], multi_label=multi_label)[0]) > 50


def create_disjoint_boxes(count, scores):
    y, x = np.divmod(np.arange(count), 200)
    return np.column_stack([x * 0.3 + 1, y * 0.3 + 1, np.full((count, 2), 0.2), np.broadcast_to(scores, count)])


def test_candidate_limit_applies_per_image():
    dense, sparse = (
        create_disjoint_boxes(31_000, np.random.default_rng(3).uniform(0.3, 1, 31_000)),
        create_disjoint_boxes(31_000, 0),
    )
    sparse[12_345, 4] = 0.5
    with compare_with_numpy(DecodedBoxHead(31_000, False, False), class_count=1) as (run_batch, _):
        first, second = run_batch([np.stack([dense, sparse])])
    assert (len(first), first.candidates_dropped, len(second)) == (300, 1000, 1)


def test_nms_considers_only_top_30000_candidates():
    rows = np.tile([30.0, 30, 20, 20, 0.9], (30_002, 1))
    rows[:3] = create_disjoint_boxes(3, [0.5, 0.4, 0.3])  # ranked 30,000th, 30,001st and 30,002nd
    with compare_with_numpy(DecodedBoxHead(len(rows), False, False), class_count=1) as (run_batch, _):
        np.testing.assert_allclose(run_batch([rows[None]])[0].confidence, [0.9, 0.5])


def test_nms_keeps_6000_disjoint_boxes():
    with compare_with_numpy(DecodedBoxHead(6000, False, False), class_count=1) as (run_batch, _):
        assert (
            len(run_batch([create_disjoint_boxes(6000, np.linspace(0.3, 0.9, 6000))[None]], max_detections=10_000)[0])
            == 6000
        )


def test_nms_is_deterministic_for_ties_and_zero_area_boxes():
    rng = np.random.default_rng(4)
    tied = np.column_stack([rng.integers(0, 8, (3000, 2)) * 4, rng.integers(0, 4, (3000, 2)) * 6, np.full(3000, 0.5)])
    zero_area, zero_score = tied * [1, 1, 0, 1, 1], tied * [1, 1, 1, 1, 0]
    with compare_with_numpy(DecodedBoxHead(3000, False, False), class_count=1) as (run_batch, _):
        for _ in range(3):
            results = run_batch([np.stack([tied, zero_area, zero_score])], max_detections=3000)
            assert [len(result) for result in results[1:]] == [3000, 0]


@pytest.mark.parametrize("layout", ["documented", "hwc8"])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf])
def test_non_finite_score_fails_only_its_image(invalid_value, layout):
    with compare_with_numpy(HEAD, class_count=3, layout=layout) as (run_batch, shapes):
        outputs = [np.full((2, *shape), -9.0) for shape in shapes]
        outputs[1][0, 1, 2, 4] = invalid_value
        first, second = run_batch(outputs)
        assert isinstance(first, NonFiniteError)
        assert len(second) == 0
        outputs[1][0, 1, 2, 4] = 0
        assert not isinstance(run_batch(outputs)[0], NonFiniteError)


def test_non_finite_dfl_logit_is_ignored_below_threshold():
    with compare_with_numpy(DFL_HEAD, class_count=3) as (run_batch, shapes):
        outputs = [np.full((2, *shape), -9.0) for shape in shapes]
        outputs[1][:, 4, 2, 1], outputs[1][0, -1, 2, 1] = np.nan, 3
        first, second = run_batch(outputs)
        assert isinstance(first, NonFiniteError) and len(second) == 0


@pytest.mark.parametrize("head", [HEAD, DFL_HEAD], ids=lambda head: head.kind)
def test_compute_raw_outputs_restores_documented_layout(head):
    spec, rng = ModelSpec(("a", "b"), InputSpec.for_yolo(64), head), np.random.default_rng(5)
    with open_pipeline(spec, 2) as (pipeline, network):
        expected = network.set_outputs([rng.normal(size=(1, *shape)) for shape in spec.outputs.values()])
        actual = pipeline.compute_raw_outputs(
            [PreprocessedImage(SQUARE_IMAGE, create_identity_transform(InputSpec.for_yolo(64)))], MAX_BATCH
        )
        for output, expected_output in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(output, expected_output, strict=True)
        expected_input = arrange_input(normalize_pixels(SQUARE_IMAGE[None], spec.preprocessing), network.bindings)
        np.testing.assert_array_equal(network.input[:1], expected_input)

import asyncio
import itertools
import queue
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import trtship
from tests.synthetic_images import create_noise, create_scene, encode_image
from trtship.engines.builder import build
from trtship.engines.targets import can_build_locally
from trtship.errors import OptionError
from trtship.runtime.backends.onnxruntime import has_cuda_provider


@pytest.fixture(
    scope="module",
    params=[
        ("onnxruntime", "cpu"),
        ("openvino", "cpu"),
        pytest.param(("tensorrt", "cuda"), marks=pytest.mark.cuda),
        pytest.param(("onnxruntime", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def model(request, detector_bundle):
    backend, device = request.param
    if backend == "tensorrt":
        if not can_build_locally():
            pytest.skip("needs TensorRT")
        build(detector_bundle, precision="fp32")
    elif not find_spec(backend) or (device == "cuda" and not has_cuda_provider()):
        pytest.skip(f"needs {backend} for {device}")
    with trtship.load(
        detector_bundle, backend=backend, precision="fp32", device=device, max_detections=5
    ) as loaded_model:
        yield loaded_model


def assert_detections_match(actual, expected):
    assert len(expected) > 0
    assert actual.labels == expected.labels
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-4)
    np.testing.assert_allclose(actual.xyxy, expected.xyxy, atol=0.01)


def test_predict_gives_same_result_for_every_input_type(model, tmp_path):
    red = create_scene(0) // 4 + np.array([190, 0, 0], np.uint8)
    (path := tmp_path / "red.png").write_bytes(encode_image(red))
    expected = model.predict(red)
    rgba, strided = np.dstack([red, np.full(red.shape[:2], 255, np.uint8)]), np.asfortranarray(red)
    for image in (path, str(path), path.read_bytes(), Image.fromarray(red), rgba, strided):
        assert_detections_match(model.predict(image), expected)
    assert_detections_match(model.predict(red[..., ::-1], bgr=True), expected)
    assert_detections_match(model.predict(red[..., 0]), model.predict(red[..., [0, 0, 0]]))
    assert model.predict(red[..., ::-1]).to_dict() != expected.to_dict()


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 17])
def test_predict_batch_and_stream_match_predict(model, count):
    inputs = [create_scene(seed, 100 + seed, 80) for seed in range(count)]
    for results in (model.predict_batch(inputs), list(model.stream(inputs))):
        assert len(results) == count
        for result, image in zip(results, inputs, strict=True):
            assert_detections_match(result, model.predict(image))


@pytest.mark.parametrize("convert", [np.asarray, lambda pixels: encode_image(pixels, "JPEG")], ids=["array", "jpeg"])
@pytest.mark.parametrize(("width", "height"), [(1, 1), (20_000, 20), (20, 20_000)])
def test_predict_clips_boxes_at_extreme_aspect_ratios(model, width, height, convert):
    boxes = model.predict(convert(create_noise(0, width, height)), confidence=0.001).xyxy
    assert len(boxes) and np.isfinite(boxes).all() and (boxes >= 0).all() and (boxes <= [width, height] * 2).all()


@pytest.mark.parametrize("container", [list, iter])
def test_stream_continues_after_invalid_images(model, tmp_path, container):
    valid_image = encode_image(create_scene(1))
    (tmp_path / "page.jpg").write_text("<html>")
    (tmp_path / "empty.jpg").touch()
    first, html, empty, last = model.stream(
        container([valid_image, tmp_path / "page.jpg", tmp_path / "empty.jpg", valid_image])
    )
    assert (html.kind, empty.kind) == ("not_an_image", "not_an_image")
    assert_detections_match(last, first)
    for call in (lambda: model.predict(b""), lambda: model.predict_batch([valid_image, b"", valid_image])):
        with pytest.raises(trtship.ImageError):
            call()
        assert_detections_match(model.predict(valid_image), first)


def test_stream_yields_results_while_iterator_blocks(model):
    source = queue.Queue()
    results = model.stream(iter(lambda: source.get(timeout=60), None))
    for burst_size in (1, 3):
        for seed in range(burst_size):
            source.put(encode_image(create_scene(seed)))
        for seed in range(burst_size):
            assert_detections_match(next(results), model.predict(create_scene(seed)))
    source.put(None)
    assert list(results) == []


@pytest.mark.parametrize("same_thread", [False, True])
def test_stream_yields_earlier_results_before_iterator_error(model, same_thread):
    def generate_images():
        yield from map(create_scene, range(3))
        raise ConnectionError

    results = model.stream(generate_images(), same_thread=same_thread)
    assert len(list(itertools.islice(results, 3))) == 3
    with pytest.raises(ConnectionError):
        next(results)


def test_stream_suggests_same_thread_for_thread_bound_iterator(model):
    database = sqlite3.connect(":memory:")

    def query_images():
        return (row[0] for row in database.execute("select ?", [encode_image(create_scene(0))]))

    with pytest.raises(sqlite3.ProgrammingError, match="same_thread=True"):
        list(model.stream(query_images()))
    assert_detections_match(*model.stream(query_images(), same_thread=True), model.predict(create_scene(0)))


def test_stream_copies_pil_images_that_iterator_closes(model, images):
    def open_images(paths):
        for path in paths:
            with Image.open(path) as image:
                yield image

    paths = sorted(images.iterdir())
    for result, path in zip(model.stream(open_images(paths)), paths, strict=True):
        assert_detections_match(result, model.predict(path))


def test_predict_async_supports_concurrency_and_cancellation(model):
    async def predict_concurrently():
        tasks = [asyncio.create_task(model.predict_async(encode_image(create_scene(seed % 8)))) for seed in range(64)]
        await asyncio.sleep(0)
        for task in tasks[40:48]:
            task.cancel()
        with pytest.raises(trtship.ImageError, match="not an image"):
            await model.predict_async(b"<html>")
        return await asyncio.gather(*tasks[:40], *tasks[48:])

    expected = [model.predict(create_scene(seed)) for seed in range(8)]
    for index, result in enumerate(asyncio.run(predict_concurrently())):
        assert_detections_match(result, expected[index % 8])


def test_stream_is_lazy_and_copies_reused_array(model):
    def generate_frames():
        frame = create_scene(0)
        for seed in itertools.count():
            frame[:] = create_scene(seed)
            yield frame

    for seed, result in enumerate(itertools.islice(model.stream(generate_frames()), 6)):
        assert_detections_match(result, model.predict(create_scene(seed)))


def test_predict_is_thread_safe(model):
    inputs = [create_scene(seed) for seed in range(8)]
    expected = [model.predict(image, max_detections=1 + seed % 2) for seed, image in enumerate(inputs)]

    def predict_repeatedly(seed):
        return [
            model.predict(inputs[seed], max_detections=1 + seed % 2)
            for _ in range(200 if model.choice.gpu is None else 20)
        ]

    with ThreadPoolExecutor(8) as pool:
        for results, expected_result in zip(list(pool.map(predict_repeatedly, range(8))), expected, strict=True):
            for result in results:  # checked after all calls, to detect a result whose memory was reused
                assert_detections_match(result, expected_result)


def test_model_rejects_invalid_arguments_and_use_after_close(classifier_bundle):
    with trtship.load(classifier_bundle) as model:
        with pytest.raises(OptionError, match="fraction from 0 to 1"):
            model.predict(create_scene(0), confidence=25)
        with pytest.raises(OptionError, match="iterable of images or a 4-D array, got str"):
            model.predict_batch("a.jpg")
    with pytest.raises(trtship.BackendError, match="closed"):
        model.predict(create_scene(0))


def test_inference_imports_neither_torch_nor_telemetry(classifier_bundle, images):
    script = """
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
import trtship
assert "onnxruntime" not in sys.modules and os.environ["ORT_DISABLE_TELEMETRY"] == "1"
trtship.load(sys.argv[1], backend="openvino").predict(sys.argv[2])
print(*sys.modules.keys() & {"torch", "onnx", "onnx_ir", "openvino", "openvino_telemetry"})
"""
    command = [sys.executable, "-c", script, classifier_bundle, images / "000.jpg"]
    assert subprocess.check_output(command, text=True).split() == ["openvino"]

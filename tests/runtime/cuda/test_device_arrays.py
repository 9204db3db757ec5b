import json
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import trtship
from tests.doubles.driver import read_counters
from tests.runtime.cuda.scripted_network import MAX_BATCH, create_model
from tests.synthetic_images import create_noise, create_scene, encode_image
from trtship.bundle import InputSpec, ModelSpec, Resize
from trtship.engines.builder import build
from trtship.engines.targets import can_build_locally
from trtship.runtime.cuda.driver import CudaStream
from trtship.runtime.cuda.memory import upload_constant
from trtship.runtime.imaging.decoding import preprocess_image
from trtship.runtime.imaging.preprocessing import build_normalization_lut, normalize_pixels

INPUT_SPECS = [InputSpec.for_yolo(32), InputSpec(Resize.CROP, 24, 32)]
PIXELS = create_noise(0, 70, 50)


def create_classifier(input_spec, **options):
    return create_model(ModelSpec(("a", "b"), input_spec), **options)


def assert_input_equals(network, image, input_spec):
    expected = normalize_pixels(preprocess_image(image, input_spec)[None], input_spec)[0]
    np.testing.assert_allclose(
        network.input[0], expected, atol=1.01 * np.diff(build_normalization_lut(input_spec)).max()
    )


def create_device_view(view, pointer=None, **fields):
    """A `__cuda_array_interface__` object for `view`, a view of PIXELS, over the device copy at `pointer`."""
    address = view.ctypes.data if pointer is None else pointer + view.ctypes.data - PIXELS.ctypes.data
    return SimpleNamespace(__cuda_array_interface__={**view.__array_interface__, "data": (address, False), **fields})


@pytest.mark.cuda
@pytest.mark.parametrize("input_spec", INPUT_SPECS, ids=lambda input_spec: input_spec.resize)
def test_predict_reads_strided_device_views(input_spec):
    model, (network,) = create_classifier(input_spec)
    with model, network.stream.context, ExitStack() as owner:
        pointer = int(upload_constant(network.stream, PIXELS, owner))
        planes = PIXELS.reshape(3, 50, 70).transpose(1, 2, 0)
        for view in (PIXELS, planes, PIXELS[5:40:2, ::-1], PIXELS[..., 1], PIXELS[..., 2:], PIXELS.reshape(150, 70)):
            model.predict(create_device_view(view, pointer))
            assert_input_equals(network, view, input_spec)
        (result,) = model.stream(iter([create_device_view(PIXELS, pointer)]), bgr=True)
        assert len(result) == 2
        assert_input_equals(network, PIXELS[..., ::-1], input_spec)


@pytest.mark.test_driver
def test_predict_synchronizes_producer_stream():
    model, (network,) = create_classifier(INPUT_SPECS[0])
    with model, closing(CudaStream(0)) as producer_stream, producer_stream.context, ExitStack() as owner:
        pointer, before = producer_stream.context.allocate_device(PIXELS.nbytes, owner), read_counters()
        producer_stream.copy_to_device(pointer, PIXELS.ctypes.data, PIXELS.nbytes)
        model.predict(create_device_view(PIXELS, pointer, stream=producer_stream.handle))
        assert_input_equals(network, PIXELS, INPUT_SPECS[0])
        model.predict(create_device_view(PIXELS, pointer))
        assert read_counters().legacy_synchronizations == before.legacy_synchronizations + 1


@pytest.mark.cuda
def test_invalid_device_array_yields_bad_input_failure(classifier_bundle):
    with create_classifier(INPUT_SPECS[0])[0] as model, trtship.load(classifier_bundle, device="cpu") as cpu_model:
        for tested_model, array, message in (
            (model, PIXELS, "autoprimaryctx"),
            (model, PIXELS.astype(np.float32), "must be uint8"),
            (model, PIXELS.transpose(2, 0, 1), "permute"),
            (cpu_model, PIXELS, "Only the tensorrt backend"),
        ):
            (failure,) = tested_model.stream([create_device_view(array)])
            assert failure.kind == "bad_input" and message in failure.message


@pytest.mark.cuda
@pytest.mark.parametrize("input_spec", INPUT_SPECS, ids=lambda input_spec: input_spec.resize)
def test_reduced_jpeg_input_matches_cpu_preprocessing(input_spec):
    model, (network,) = create_classifier(input_spec)
    with model:
        model.predict(data := encode_image(create_noise(0, 403, 301), "JPEG"))
        assert_input_equals(network, data, input_spec)


@pytest.mark.cuda
def test_stream_uses_both_execution_slots():
    model, networks = create_classifier(INPUT_SPECS[1], slot_count=2)
    with model:
        model.warm_up()
        for index, network in enumerate(networks):
            network.set_outputs([np.eye(2)[[index] * MAX_BATCH]])
        assert {result.labels[0] for result in model.stream([encode_image(PIXELS)] * 400)} == {"a", "b"}


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_predict_waits_for_pending_torch_and_cupy_writes(library):
    package = pytest.importorskip(library)
    model, (network,) = create_classifier(INPUT_SPECS[0])
    stream = package.cuda.Stream() if library == "torch" else package.cuda.Stream(non_blocking=True)
    with model, stream:
        frame = package.asarray(PIXELS, **({"device": "cuda"} if library == "torch" else {}))
        for _ in range(1000):
            frame += 1
        model.predict(frame)
        assert_input_equals(network, PIXELS + np.uint8(1000 % 256), INPUT_SPECS[0])


@pytest.mark.gpu
def test_pycuda_example_matches_host_prediction(detector_bundle, tmp_path):
    if not (find_spec("pycuda") and can_build_locally()):
        pytest.skip("needs PyCUDA and TensorRT")
    bundle = shutil.copytree(detector_bundle, tmp_path / "bundle")
    build(bundle, precision="fp16")
    (tmp_path / "a.png").write_bytes(encode_image(create_scene(0)))
    example = Path(__file__).parents[3] / "examples/inside_pycuda.py"
    actual = json.loads(subprocess.check_output([sys.executable, example, bundle, tmp_path / "a.png"]))
    with trtship.load(bundle, backend="tensorrt") as model:
        original, brightened = (
            model.predict((create_scene(0).astype(int) + offset).clip(0, 255).astype(np.uint8)) for offset in (0, 20)
        )
    assert actual == brightened.to_dict() != original.to_dict()

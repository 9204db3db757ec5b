"""The Open Inference Protocol routes, tested with NVIDIA's `tritonclient`."""

import base64
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.serving.clients import assert_tensors_match, create_image_input
from tests.synthetic_images import create_scene, encode_image
from trtship.serving.http.errors import BadRequestError
from trtship.serving.http.protocol import parse_request

JPEGS = [encode_image(create_scene(seed), "JPEG") for seed in range(3)]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as triton_client:
        yield triton_client


@pytest.mark.parametrize("is_binary", [True, False])
def test_infer_outputs_match_runtime_and_model_metadata(client, detector, is_binary):
    assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("detector", "1")
    assert not client.is_model_ready("other") and client.get_server_metadata()["name"] == "trtship"
    output_metadata = client.get_model_metadata("detector")["outputs"]
    outputs = [triton.InferRequestedOutput(output["name"], is_binary) for output in output_metadata]
    options = {"confidence": float(max(result.confidence[2] for result in detector.stream(JPEGS)) - 0.001)}
    response = client.infer(
        "detector", [create_image_input(JPEGS)], outputs=outputs, request_id="7", parameters=options
    )
    assert_tensors_match(response.as_numpy, detector.predict_batch(JPEGS, **options))
    assert response.get_response()["id"] == "7" and len(set(response.as_numpy("count"))) > 1
    for output in output_metadata:
        array = response.as_numpy(output["name"])
        assert (array.dtype, array.ndim) == (triton_to_np_dtype(output["datatype"]), len(output["shape"]))


@pytest.mark.parametrize("is_binary", [True, False])
def test_infer_accepts_uint8_pixels_and_returns_empty_tensors(client, detector, is_binary):
    pixels = np.stack([create_scene(0, 40, 30), create_scene(1, 40, 30)])
    tensor = triton.InferInput("image", list(pixels.shape), "UINT8").set_data_from_numpy(pixels, is_binary)
    assert_tensors_match(client.infer("detector", [tensor]).as_numpy, detector.predict_batch(pixels))
    assert client.infer("detector", [tensor], parameters={"confidence": 1}).as_numpy("xyxy").shape == (2, 0, 4)


def test_infer_accepts_nested_base64_json(server, detector):
    tensor = {"name": "image", "shape": [1, 1], "datatype": "BYTES", "data": [[base64.encodebytes(JPEGS[0]).decode()]]}
    outputs = server.send_request("/v2/models/detector/infer", json.dumps({"inputs": [tensor]})).json["outputs"]
    arrays = {output["name"]: np.reshape(output["data"], output["shape"]) for output in outputs}
    assert_tensors_match(arrays.get, detector.predict_batch(JPEGS[:1]))


def test_infer_errors_are_readable_by_tritonclient(client):
    with pytest.raises(InferenceServerException, match=r"415.*Image 1, not_an_image"):
        client.infer("detector", [create_image_input([JPEGS[0], b"<html>"])])
    with pytest.raises(InferenceServerException, match="one of: count"):
        client.infer("detector", [create_image_input(JPEGS)], outputs=[triton.InferRequestedOutput("boxes")])
    with pytest.raises(InferenceServerException, match="has only detector"):
        client.infer("detector", [create_image_input(JPEGS)], model_version="2")


@pytest.mark.parametrize(
    ("model_name", "output_name", "extract_value"),
    [
        ("raw", "output0", lambda result: result["tensors"][0]),
        ("cascade", "screen_score", lambda result: result["screen"]["score"]),
    ],
)
def test_infer_matches_predict_for_raw_model_and_cascade(request, model_name, output_name, extract_value):
    server = request.getfixturevalue(f"{model_name}_server")
    expected = [extract_value(server.send_request("/predict", image).json) for image in JPEGS]
    with triton.InferenceServerClient(server.address) as client:
        actual = client.infer(model_name, [create_image_input(JPEGS)]).as_numpy(output_name)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=5), st.integers(1, 9))
def test_parse_request_round_trips_binary_data_and_rejects_truncated_body(files, removed_byte_count):
    body, json_length = triton.InferenceServerClient.generate_request_body([create_image_input(files)])
    assert parse_request(body, str(json_length), lambda _: None)[1] == files
    with pytest.raises(BadRequestError):
        parse_request(body[:-removed_byte_count], str(json_length), lambda _: None)


JSON_VALUES = st.recursive(st.none() | st.integers(-1, 300) | st.floats() | st.text(max_size=4), st.lists, max_leaves=6)


@given(
    st.sampled_from(["BYTES", "UINT8", "FP32"]),
    st.sampled_from([[1], [1, 1, 3], [0], []]) | JSON_VALUES,
    st.lists(JSON_VALUES, max_size=3),
    st.none() | st.fixed_dictionaries({"binary_data_size": JSON_VALUES}),
)
def test_parse_request_returns_images_or_raises_400(datatype, shape, data, parameters):
    tensor = {"name": "image", "datatype": datatype, "shape": shape, "data": data, "parameters": parameters}
    try:
        _, images = parse_request(json.dumps({"inputs": [tensor]}).encode(), None, lambda _: None)
    except BadRequestError as error:
        assert error.status == 400
    else:
        assert images and all(isinstance(image, bytes | np.ndarray) for image in images)

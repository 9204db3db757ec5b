"""Real responses, validated against the document that the server returns from /openapi.json."""

import json

import jsonschema
import pytest

from tests.serving.servers import encode_multipart
from tests.synthetic_images import create_scene, encode_image

JPEG = encode_image(create_scene(0), "JPEG")


def create_validator(server, status):
    """A validator for the JSON body of POST /predict with `status`. It also rejects undocumented keys."""
    document = server.send_request("/openapi.json").json
    for component in document["components"]["schemas"].values():
        component["additionalProperties"] = False
    schema = document["paths"]["/predict"]["post"]["responses"][str(status)]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator({**schema, "components": document["components"]})


@pytest.mark.parametrize(
    ("fixture_name", "key"),
    [
        ("server", "detections"),
        ("classifier_server", "classes"),
        ("raw_server", "tensors"),
        ("cascade_server", "screen"),
    ],
)
def test_result_matches_served_schema(request, fixture_name, key):
    server = request.getfixturevalue(fixture_name)
    response = server.send_request("/predict", JPEG)
    assert response.status == 200 and response.json[key]
    create_validator(server, 200).validate(response.json)


@pytest.mark.parametrize(
    ("query", "body", "headers", "status"),
    [
        pytest.param("?iou=2", JPEG, {}, 400, id="invalid_option"),
        pytest.param("", JPEG, {"Origin": "null"}, 403, id="cross_origin"),
        pytest.param("", bytes(2 << 20), {}, 413, id="oversized_body"),
        pytest.param("", b"<html>", {}, 415, id="not_an_image"),
        pytest.param("", JPEG[:200], {}, 422, id="truncated_image"),
    ],
)
def test_error_matches_served_schema(server, query, body, headers, status):
    response = server.send_request(f"/predict{query}", body, headers)
    assert response.status == status and response.json["error"]
    create_validator(server, status).validate(response.json)


def test_ndjson_lines_match_served_schema(server):
    response = server.send_request("/predict", *encode_multipart((b'filename="a"', JPEG), (b'filename="b"', b"<html>")))
    lines = response.body.splitlines()
    assert response.headers["Content-Type"] == "application/x-ndjson" and len(lines) == 2
    for line in lines:
        create_validator(server, 200).validate(json.loads(line))


def test_served_schema_rejects_missing_and_unknown_keys(server):
    validator = create_validator(server, 200)
    assert not validator.is_valid({"detections": [{"confidence": 0.5, "class_id": 0, "label": "fire"}]})
    assert not validator.is_valid({"boxes": []})

"""POST /predict, and the limits, access control and metrics that apply to every route."""

import json
import socket
import ssl
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak import create_invalid_images
from tests.serving.servers import BufferedResponse, ServerProcess, encode_multipart, wait_until
from tests.synthetic_images import create_scene, encode_image
from trtship.errors import OptionError
from trtship.serving.http.errors import BadRequestError
from trtship.serving.http.uploads import parse_upload
from trtship.serving.parameters import OPTION_TYPES, parse_options

JPEGS = [encode_image(create_scene(seed), "JPEG") for seed in range(24)]
JPEG = JPEGS[0]
CONTENT_LENGTH_HEADER = f"Content-Length: {len(JPEG)}"
TOKEN = "0123456789abcdef"


def test_predict_response_equals_cli_output(server, cli, detector_bundle, images):
    path = images / "000.jpg"
    expected = cli("predict", detector_bundle, path, "--max-detections", 4)[1]
    assert len(json.loads(expected)["detections"]) == 4
    raw_response = server.send_request(f"/predict?max_detections=4&source={quote(str(path))}", path.read_bytes())
    file_part = (b'name="any"; filename="%s"' % bytes(path), path.read_bytes())
    form_response = server.send_request("/predict", *encode_multipart(file_part, (b'name="max-detections"', b" 4\n")))
    assert raw_response.body.decode() == form_response.body.decode() == expected
    assert raw_response.headers["Content-Type"] == "application/json"


def test_predict_response_is_independent_of_request_encoding(server):
    expected = server.send_request("/predict", JPEG).body
    for content_type in ("image/png", "application/x-www-form-urlencoded", "multipart/form-data"):
        assert server.send_request("/predict", JPEG, {"Content-Type": content_type}).body == expected
    assert server.send_request("/predict", iter([JPEG[:100], JPEG[100:]])).body == expected
    assert server.send_request("/predict?source=-", *encode_multipart((b'name="image"', JPEG))).body == expected
    h2c_upgrade_headers = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAA")
    with server.start_upload(CONTENT_LENGTH_HEADER, *h2c_upgrade_headers, body=JPEG) as connection:
        assert BufferedResponse.from_socket(connection).body == expected
    with server.start_upload(CONTENT_LENGTH_HEADER, "Expect: 100-continue") as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 100")
        connection.sendall(JPEG)
        assert BufferedResponse.from_socket(connection).body == expected


def test_multipart_request_returns_one_line_per_file(server, detector):
    files = {"a.jpg": JPEGS[1], "火.jpg": b"<html>", "c.jpg": JPEGS[2]}
    parts = [(f'filename="{name}"'.encode(), content) for name, content in files.items()]
    response = server.send_request("/predict", *encode_multipart(*parts))
    expected = [
        {"source": name, **result.to_dict()}
        for name, result in zip(files, detector.stream(list(files.values())), strict=True)
    ]
    assert response.status == 200 and list(map(json.loads, response.body.splitlines())) == expected
    assert server.send_request("/predict", *encode_multipart(*[(b'filename="a"', b"x")] * 9)).status == 413


def test_invalid_image_returns_4xx_with_error_kind(server):
    for content, kind in create_invalid_images():
        response = server.send_request("/predict", content)
        assert response.status == {"not_an_image": 415, "too_large": 413}.get(kind, 422)
        assert response.json["error"]["kind"] == kind


@pytest.mark.parametrize(
    ("query", "expected_message"),
    [
        ("confidence=25", "from 0 to 1"),
        ("iou=nan", "from 0 to 1"),
        ("conf=0.5", "one of: confidence"),
        ("top_k=x", "top_k must be an integer, got 'x'"),
        ("top_k=1&top-k=2", "conflicting values 1 and 2"),
    ],
)
def test_invalid_option_returns_400(server, query, expected_message):
    response = server.send_request(f"/predict?{query}", JPEG)
    assert response.status == 400 and expected_message in response.json["error"]["message"]


def test_server_does_not_fetch_urls_or_read_paths(server, images):
    with socket.create_server(("127.0.0.1", 0)) as listening_socket:
        for location in (str(images / "000.jpg"), f"http://127.0.0.1:{listening_socket.getsockname()[1]}/a.jpg"):
            tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [location]}
            form = encode_multipart((b'name="image"', location.encode()))
            assert server.send_request("/predict", location.encode()).status == 415
            assert server.send_request(f"/predict?source={quote(location)}", b"").status == 415
            assert server.send_request("/predict", *form).status == 400
            assert server.send_request("/v2/models/detector/infer", json.dumps({"inputs": [tensor]})).status == 400
        listening_socket.setblocking(False)
        with pytest.raises(BlockingIOError):
            listening_socket.accept()


def test_oversized_body_returns_413_before_upload(server):
    for extra_headers in ([], ["Expect: 100-continue"]):
        with server.start_upload(f"Content-Length: {1 << 40}", *extra_headers) as connection:
            assert connection.recv(12, socket.MSG_PEEK) == b"HTTP/1.1 413"
            assert "--max-body" in BufferedResponse.from_socket(connection).json["error"]["message"]
    assert server.send_request("/predict", iter([bytes(1 << 16)] * 32)).status == 413
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):  # urllib reads the response only after sending the body
        opener.open(f"http://{server.address}/predict", bytes(32 << 20))
    assert server.read_metric("trtship_queue_bytes") == 0


def test_full_queue_returns_503_and_completes_admitted_requests(server, detector):
    server.pause_path.touch()
    with ThreadPoolExecutor(8) as pool:
        try:
            admitted = [pool.submit(server.send_request, "/predict", image) for image in JPEGS[:8]]
            wait_until(lambda: server.read_metric("trtship_queue_images") == 8)
            rejected = [server.send_request("/predict", image) for image in JPEGS[8:]]
            assert server.send_request("/health").status == 200
        finally:
            server.pause_path.unlink()
    assert {(response.status, response.headers["Retry-After"]) for response in rejected} == {(503, "1")}
    for future, expected in zip(admitted, detector.stream(JPEGS[:8]), strict=True):
        assert future.result().json == {"source": "-", **expected.to_dict()}


def test_client_disconnect_releases_queue_capacity(server):
    server.pause_path.touch()
    try:
        with (
            server.start_upload(CONTENT_LENGTH_HEADER, body=JPEG),
            server.start_upload(CONTENT_LENGTH_HEADER, body=JPEG[:99]),
        ):
            wait_until(lambda: server.read_metric("trtship_queue_bytes") == len(JPEG) + 99)
        wait_until(lambda: server.read_metric("trtship_queue_bytes") == server.read_metric("trtship_queue_images") == 0)
    finally:
        server.pause_path.unlink()
    assert server.send_request("/predict", JPEG).status == 200 and "Traceback" not in server.log


def test_concurrent_requests_are_batched(classifier_bundle):
    with (
        ServerProcess(classifier_bundle, "--backend", "onnxruntime", max_batch=4) as server,
        ThreadPoolExecutor(24) as pool,
    ):
        expected = [server.send_request("/predict", image).json["classes"][0] for image in JPEGS]
        server.pause_path.touch()
        futures = [pool.submit(server.send_request, "/predict", image) for image in JPEGS]
        wait_until(lambda: server.read_metric("trtship_queue_images") == 24)
        server.pause_path.unlink()
        actual = [future.result().json["classes"][0] for future in futures]
        assert actual == [pytest.approx(prediction, abs=1e-4) for prediction in expected]
        assert "4" in server.batch_sizes_path.read_text()


def test_metrics_count_images_and_exclude_client_strings(server):
    metric_name = 'trtship_images_total{outcome="ok"}'
    server.send_request("/predict", JPEG)
    initial_count = server.read_metric(metric_name)
    statuses = [server.send_request(path, JPEG).status for path in ("/predict", "/secret", "/v2/models/secret/infer")]
    assert statuses == [200, 404, 404]
    metrics_text = server.send_request("/metrics").body.decode()
    assert server.read_metric(metric_name) == initial_count + 1 and "secret" not in metrics_text
    assert "trtship_request_seconds" in [family.name for family in text_string_to_metric_families(metrics_text)]


@pytest.mark.parametrize(
    ("path", "body", "route_label", "status"),
    [
        ("/", None, "home", 200),
        ("/health", None, "live", 200),
        ("/ready", None, "ready", 200),
        ("/model", None, "model", 200),
        ("/metrics", None, "metrics", 200),
        ("/predict", b"", "predict", 415),
        ("/v2", None, "server_metadata", 200),
        ("/v2/models/detector", None, "model_metadata", 200),
        ("/v2/models/detector/ready", None, "model_ready", 200),
        ("/v2/models/detector/infer", b"", "infer", 400),
        ("/missing", None, "none", 404),
    ],
)
def test_route_labels_in_metrics_are_stable(server, path, body, route_label, status):
    assert server.send_request(path, body).status == status
    assert server.read_metric(f'trtship_requests_total{{route="{route_label}",status="{status}"}}') >= 1


def test_server_without_token_rejects_foreign_origin_and_host(server):
    assert server.send_request("/predict", JPEG, {"Origin": f"http://{server.address}"}).status == 200
    for headers in ({"Origin": "http://site.example"}, {"Origin": "null"}, {"Host": "site.example"}):
        assert server.send_request("/predict", JPEG, headers).status == 403


def test_bearer_token_authentication_over_tls(classifier_bundle, tmp_path):
    token_path, key_path, certificate_path = tmp_path / "token", tmp_path / "key.pem", tmp_path / "certificate.pem"
    token_path.write_bytes(f"\ufeff{TOKEN}\r\n".encode())
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key_path, "-out", certificate_path]
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    flags = ("--token-file", token_path, "--tls-cert", certificate_path, "--tls-key", key_path, "--verbose")
    tls_context = ssl.create_default_context(cafile=certificate_path)
    with ServerProcess(classifier_bundle, *flags, tls_context=tls_context) as server:
        for header in ("", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"):
            assert server.send_request("/predict", JPEG, {"Authorization": header}).status == 401
        assert server.send_request("/predict", JPEG, {"Authorization": f"bearer {TOKEN}", "Host": "box"}).status == 200
        expected = {"/metrics": 401, "/model": 401, "/v2/models/classifier": 401, "/ready": 200}
        assert {path: server.send_request(path).status for path in expected} == expected
        assert TOKEN not in server.log


@pytest.mark.parametrize(
    ("flags", "token", "expected_message"),
    [
        (["--host", "0.0.0.0"], None, "requires a bearer token"),
        (["--host", "0.0.0.0"], "", "16 or more"),
        (["--max-queue", 0], None, "at least 1"),
        (["--tls-cert", "missing.pem"], None, "PEM"),
        (["--name", "../up"], None, "Invalid --name"),
    ],
)
def test_serve_rejects_unsafe_or_invalid_flags(cli, classifier_bundle, monkeypatch, flags, token, expected_message):
    if token is not None:
        monkeypatch.setenv("TRTSHIP_TOKEN", token)
    status, _, stderr = cli("serve", classifier_bundle, "--port", 0, *flags)
    assert status == 1 and expected_message in stderr


def test_serve_reports_port_in_use(cli, server, classifier_bundle):
    assert "Try another --port" in cli("serve", classifier_bundle, "--port", server.port)[2]


BOUNDARY_FRAGMENTS = st.sampled_from([b"\r", b"\n", b"\r\n--se", b"--", b"\0", b"p\r\n"])
FILE_CONTENTS = st.lists(BOUNDARY_FRAGMENTS | st.binary(max_size=9)).map(b"".join)


@given(st.lists(FILE_CONTENTS.filter(lambda content: b"--sep" not in content), min_size=1, max_size=4), st.data())
def test_parse_upload_round_trips_files_and_rejects_truncated_body(files, data):
    body, headers = encode_multipart(*((b'filename="a"', content) for content in files))
    assert parse_upload(body, headers["Content-Type"], [], lambda _: None).images == files
    truncated_body = body[: data.draw(st.integers(0, len(body) - 3))]
    with pytest.raises(BadRequestError):
        parse_upload(truncated_body, headers["Content-Type"], [], lambda _: None)


@given(st.sampled_from(list(OPTION_TYPES)), st.text(max_size=5) | st.floats() | st.integers(-1, 9) | st.booleans())
def test_parse_options_returns_declared_type_or_raises_with_option_name(name, value):
    try:
        assert type(parse_options([(name, value)])[name]) is OPTION_TYPES[name]
    except OptionError as error:
        assert name in str(error)

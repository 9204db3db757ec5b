"""Hot swapping, graceful shutdown and health checks."""

import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import trtship
from tests import networks
from tests.serving.servers import TIMEOUT_SECONDS, BufferedResponse, ServerProcess, wait_until
from tests.synthetic_images import create_scene, encode_image

JPEG = encode_image(create_scene(0), "JPEG")


def test_hot_swap_drops_no_request_and_rejects_invalid_bundles(bundle, detector_bundle, tmp_path):
    symlink, stop_event = tmp_path / "current", threading.Event()
    network = networks.create_classifier(seed=1)
    new_bundle = trtship.convert(
        network, tmp_path / "new", size=32, normalization="imagenet", labels=["x", "y", "z"]
    ).path
    truncated_bundle = shutil.copytree(new_bundle, tmp_path / "truncated")
    (truncated_bundle / "model.onnx").write_bytes((new_bundle / "model.onnx").read_bytes()[:999])

    def retarget_symlink(bundle_path):
        (tmp_path / "next").symlink_to(bundle_path)
        (tmp_path / "next").replace(symlink)

    def run_client():
        observations = set()
        while not stop_event.is_set():
            response = server.send_request("/predict", JPEG)
            has_new_label = response.json["classes"][0]["label"] in "xyz"
            observations.add((response.status, response.headers["Trtship-Version"], has_new_label))
        return observations

    def get_model_info():
        return server.send_request("/model").json

    retarget_symlink(bundle)
    with ServerProcess(symlink, "--precision", "fp32") as server, ThreadPoolExecutor(4) as pool:
        old_version, client_futures = get_model_info()["version"], [pool.submit(run_client) for _ in range(4)]
        try:
            for bundle_path, reason in ((truncated_bundle, "model.onnx"), (detector_bundle, "task is detect")):
                retarget_symlink(bundle_path)
                wait_until(lambda reason=reason: reason in (get_model_info()["rejected"] or ""))
                assert get_model_info()["version"] == old_version
            retarget_symlink(truncated_bundle)
            shutil.copy(new_bundle / "model.onnx", truncated_bundle)  # simulates an interrupted copy that completes
            wait_until(lambda: "Swapped" in server.log)
            success_count = server.read_metric('trtship_images_total{outcome="ok"}')
            wait_until(lambda: server.read_metric('trtship_images_total{outcome="ok"}') > success_count + 20)
        finally:
            stop_event.set()
        assert get_model_info()["rejected"] is None
        assert server.read_metric('trtship_swaps_total{outcome="swapped"}') == 1
        observations = set().union(*(future.result() for future in client_futures))
        assert observations == {(200, old_version, False), (200, get_model_info()["version"], True)}


def is_listening(server):
    with socket.socket() as client_socket:
        return client_socket.connect_ex(("127.0.0.1", server.port)) == 0


def test_sigterm_drains_queued_requests_and_partial_uploads(classifier_bundle):
    with ServerProcess(classifier_bundle) as server, ThreadPoolExecutor(9) as pool:
        expected = server.send_request("/predict", JPEG).body
        server.pause_path.touch()
        futures = [pool.submit(server.send_request, "/predict", JPEG) for _ in range(9)]
        with server.start_upload(f"Content-Length: {len(JPEG)}", body=JPEG[:99]) as connection:
            wait_until(lambda: server.read_metric("trtship_queue_bytes") == 9 * len(JPEG) + 99)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(server))
            server.pause_path.unlink()
            connection.sendall(JPEG[99:])
            assert BufferedResponse.from_socket(connection).body == expected
        assert {future.result().body for future in futures} == {expected}
        assert server.process.wait(TIMEOUT_SECONDS) == 0


def test_failed_health_check_exits_with_status_1(classifier_bundle):
    with ServerProcess(classifier_bundle) as server:
        server.fault_path.touch()
        response = server.send_request("/predict", JPEG)
        assert response.status == 500 and b"illegal" not in response.body
        assert server.process.wait(TIMEOUT_SECONDS) == 1
        assert "failed its health check (an illegal memory access)" in server.log

"""The fastest peer script behind LitServe or FastAPI, run in the peers' virtualenv. It returns only the top class.

Usage: python -m benchmarks.peers.serving.peer_servers litserve|fastapi PORT JOB.json
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import litserve
import uvicorn
from fastapi import FastAPI, Request

from benchmarks.peers.speed.third_party_runners import OPENVINO_INT8_RUNNER_NAME, PEER_RUNNERS
from benchmarks.peers.speed.worker import PeerJob

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def _create_predictor(job_path: str) -> Any:
    job = PeerJob(**json.loads(Path(job_path).read_text()))
    predict_images = PEER_RUNNERS["Plain script, TensorRT FP16" if job.gpu else OPENVINO_INT8_RUNNER_NAME](job)
    return lambda image: {"class_id": next(iter(predict_images([image])))}


class PeerLitApi(litserve.LitAPI):  # type: ignore[misc]
    def __init__(self, job_path: str) -> None:
        super().__init__()
        self.job_path = job_path

    def setup(self, device: str) -> None:
        # Pinning each worker to one core is faster than letting every worker use all cores.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[os.getpid() % len(cores)]})
        self.predictor = _create_predictor(self.job_path)

    def decode_request(self, request: Request) -> Any:
        return request["image"].file.read()

    def predict(self, image: bytes) -> Any:
        return self.predictor(image)


def main(framework: str, port: str, job_path: str) -> None:
    if framework == "litserve":
        worker_count = len(os.sched_getaffinity(0))
        server = litserve.LitServer(PeerLitApi(job_path), accelerator="cpu", workers_per_device=worker_count)
        server.run("127.0.0.1", int(port), num_api_servers=1, log_level="error", generate_client_file=False)
        return
    app, predictor = FastAPI(), _create_predictor(job_path)

    @app.post("/predict")
    async def handle_predict(request: Request) -> Any:
        return predictor(await request.body())

    uvicorn.run(app, port=int(port), log_level="error")


if __name__ == "__main__":
    main(*sys.argv[1:])

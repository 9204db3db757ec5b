"""trtship's runners, with the default prediction options."""

from functools import partial

import trtship
from benchmarks.peers.speed.worker import NO_DETECTION, PeerJob, PeerRunner
from trtship.runtime.results import Failure, Result, ScoredResult


def get_top_class_id(result: Result | Failure) -> int:
    assert isinstance(result, ScoredResult), result
    return int(result.class_id[0]) if len(result) else NO_DETECTION


def _create_runner(job: PeerJob, *, stream: bool, backend: str = "auto", exact: bool = False) -> PeerRunner:
    model = trtship.load(job.bundle, backend=backend, device="cuda" if job.gpu else "cpu", exact=exact)
    model.warm_up()
    return lambda images: map(get_top_class_id, model.stream(iter(images)) if stream else map(model.predict, images))


PEER_RUNNERS = {
    "trtship stream": partial(_create_runner, stream=True),
    "trtship predict": partial(_create_runner, stream=False),
    "trtship stream, exact": partial(_create_runner, stream=True, exact=True),
    "trtship stream, ONNX Runtime": partial(_create_runner, stream=True, backend="onnxruntime"),
    "trtship predict, ONNX Runtime": partial(_create_runner, stream=False, backend="onnxruntime"),
}

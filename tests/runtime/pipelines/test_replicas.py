import shutil
from concurrent.futures import wait
from dataclasses import replace

import pytest

import trtship
from tests.runtime.fake_pipeline import TIMEOUT_SECONDS, RecordingPipeline, create_scheduler, submit_images
from tests.synthetic_images import create_scene, encode_image
from trtship.engines.builder import build
from trtship.errors import UnavailableError
from trtship.runtime.backends import onnxruntime
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.registry import BACKENDS
from trtship.runtime.cuda.driver import get_gpu_count
from trtship.runtime.pipelines.replicas import Replicas

IMAGES = [encode_image(create_scene(seed)) for seed in range(40)]


def test_blocked_replica_does_not_block_other_replicas():
    blocked, available = RecordingPipeline(), RecordingPipeline()
    blocked.unblocked.clear()
    scheduler = create_scheduler(Replicas([blocked, available]), 2, 0)
    futures = submit_images(scheduler, range(1, 101))
    wait(futures[-1:], 0.5)
    assert 1 <= blocked.batches.qsize() <= blocked.max_concurrency and available.batches.qsize() > 20
    blocked.unblocked.set()
    assert [future.result(TIMEOUT_SECONDS)[0] for future in futures] == list(map(str, range(1, 101)))
    scheduler.close()
    assert blocked.closed and available.closed


def test_load_opens_one_pipeline_per_gpu_and_closes_them_on_failure(classifier_bundle, monkeypatch):
    pipelines = {}

    def open_cpu_pipeline(bundle, config):
        if config.gpu == 7:
            raise UnavailableError("There is no GPU 7.")
        pipelines[config.gpu] = onnxruntime.open_pipeline(bundle, replace(config, gpu=None))
        return pipelines[config.gpu]

    monkeypatch.setitem(BACKENDS, (Backend.ONNXRUNTIME, True), open_cpu_pipeline)
    arguments = {"backend": "onnxruntime", "precision": "fp32"}
    expected = trtship.load(classifier_bundle, device="cpu", **arguments).predict_batch(IMAGES)
    with trtship.load(classifier_bundle, device=[0, 2], **arguments) as model:
        assert (list(pipelines), model.choice.device) == ([0, 2], "cuda:0,cuda:2")
        assert [result.labels for result in model.stream(IMAGES)] == [result.labels for result in expected]
    with pytest.raises(UnavailableError, match="no GPU 7"):
        trtship.load(classifier_bundle, device=[1, 7], **arguments)
    assert not pipelines[1]._network_pools


@pytest.mark.cuda
def test_multi_gpu_results_match_single_gpu(classifier_bundle, tmp_path):
    if get_gpu_count() < 2:
        pytest.skip("needs two GPUs")
    build(bundle := shutil.copytree(classifier_bundle, tmp_path / "bundle"), precision="fp16")
    with trtship.load(bundle, device="cuda:0") as single_gpu, trtship.load(bundle, device="cuda:all") as multi_gpu:
        for expected, actual in zip(single_gpu.stream(IMAGES * 20), multi_gpu.stream(IMAGES * 20), strict=True):
            assert actual.confidence == pytest.approx(expected.confidence, abs=0.01)

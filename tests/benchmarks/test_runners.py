"""The PyTorch runners, and the task-specific post-processing that they use."""

from contextlib import closing

import numpy as np
import pytest
import torch

import trtship
from tests import networks
from tests.synthetic_images import create_scene
from trtship.benchmarks.eager import EagerRunner
from trtship.benchmarks.runners import PYTORCH_IN_CUDA_PIPELINE, BenchmarkConfig, open_runner
from trtship.benchmarks.tasks import TASKS
from trtship.benchmarks.tasks.detection import decode_head
from trtship.bundle import Bundle, DflHead, Precision, Task
from trtship.evaluation.agreement import COMPARISON_OPTIONS, compute_agreement

IMAGES = [create_scene(seed, 150, 100 + 20 * seed) for seed in range(5)]


def test_every_task_is_registered():
    assert set(TASKS) == set(Task)


def test_decode_head_orders_cells_of_non_square_grid_by_row():
    rows = decode_head([torch.zeros(1, 4 * 2 + 1, 2, 3)], DflHead(strides=(8,), reg_max=2))
    assert rows[0, :, :2].tolist() == [[x, y] for y in (4, 12) for x in (4, 12, 20)]


@pytest.mark.parametrize("multi_label", [False, True])
def test_eager_runner_matches_runtime_detections(detector_bundle, multi_label):
    options = {"multi_label": multi_label, "max_detections": 10}
    eager = EagerRunner(networks.create_detector(), Bundle.open(detector_bundle).manifest.description)
    with trtship.load(detector_bundle, precision="fp32", device="cpu") as model:
        runtime_results = model.predict_batch(IMAGES, **options)
    for expected, actual in zip(eager.predict_batch(IMAGES, **options), runtime_results, strict=True):
        assert expected.labels == actual.labels != []
        np.testing.assert_allclose(expected.xyxy, actual.xyxy, atol=0.01)
        np.testing.assert_allclose(expected.confidence, actual.confidence, atol=1e-4)


@pytest.mark.gpu
def test_torch_network_in_cuda_pipeline_matches_eager_runner(detector_bundle):
    bundle, module, options = Bundle.open(detector_bundle), networks.create_detector(), vars(COMPARISON_OPTIONS)
    expected = EagerRunner(module, bundle.manifest.description).predict_batch(IMAGES, **options)
    with closing(open_runner(BenchmarkConfig(PYTORCH_IN_CUDA_PIPELINE, Precision.FP16, 0), bundle, module)) as runner:
        for _ in range(2):
            assert compute_agreement(expected, runner.predict_batch(IMAGES, **options)) > 0.9

"""`trtship predict --ray` on a real single-node cluster, and its resume and worker planning logic."""

import json
import os
import signal
import subprocess
import sys
import tarfile
import zipfile

import psutil
import pytest

from tests.serving.servers import TIMEOUT_SECONDS, wait_until
from tests.synthetic_images import create_scene, encode_image, write_images
from trtship.batch.discovery import expand_archives, list_inputs
from trtship.errors import OptionError, UnavailableError
from trtship.serving.ray.job import skip_completed_inputs
from trtship.serving.ray.workers import WorkerPlan, plan_workers


@pytest.fixture(scope="module")
def input_paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("inputs")
    directory = write_images(root / "images", 6)
    (directory / os.fsdecode(b"caf\xe9.jpg")).write_bytes(encode_image(create_scene(7)))
    (directory / "page.jpg").write_text("<html>")
    with tarfile.open(root / "a.tgz", "w:gz") as archive:
        archive.add(directory, "nested")
    with zipfile.ZipFile(root / "b.zip", "w") as archive:
        archive.writestr("only.png", encode_image(create_scene(8)))
    return [root / "a.tgz", directory, root / "b.zip", directory / "000.jpg"]


def test_ray_output_equals_local_output_after_worker_is_killed(cli, detector_bundle, input_paths, tmp_path):
    paths = [*input_paths, *[write_images(tmp_path / "repeated", 100)] * 40, *input_paths]
    output_path, partial_path = tmp_path / "rows.jsonl", tmp_path / "rows.jsonl.partial"
    arguments = ["predict", detector_bundle, *paths, "--max-detections", "2"]
    expected = cli(*arguments)[1]
    command = [sys.executable, "-m", "trtship", *arguments, "--ray", "-o", output_path]
    with subprocess.Popen(command, env={**os.environ, "RAY_ADDRESS": "local"}) as job:
        wait_until(lambda: partial_path.exists() and partial_path.read_bytes().count(b"\n") > 1600)
        children = psutil.Process(job.pid).children(recursive=True)
        (worker,) = [process for process in children if "Predictor" in " ".join(process.cmdline())]
        worker.send_signal(signal.SIGKILL)
        row_count_at_kill = partial_path.read_bytes().count(b"\n")
        assert job.wait(2 * TIMEOUT_SECONDS) == 0
    assert row_count_at_kill < 3000 and output_path.read_text() == expected
    assert len(list(map(json.loads, expected.splitlines()))) == 4036


def test_skip_completed_inputs_resumes_at_every_offset(input_paths):
    sources = [image.source for image in expand_archives(list_inputs(input_paths))]
    for completed_count in range(len(sources) + 1):
        images = expand_archives(inputs := list_inputs(input_paths))
        assert [next(images).source for _ in range(completed_count)] == sources[:completed_count]
        remaining_images = expand_archives(skip_completed_inputs(inputs, completed_count))
        assert [image.source for image in remaining_images] == sources[completed_count:]


@pytest.mark.parametrize(
    ("node_resources", "device", "backend", "expected"),
    [
        ([{"CPU": 2}], "auto", "auto", WorkerPlan(1, 2, 0)),
        ([{"CPU": 32}, {"CPU": 12}, {}], "auto", "auto", WorkerPlan(11, 4, 0)),
        ([{"CPU": 16, "GPU": 2}, {"CPU": 4, "GPU": 1}, {"CPU": 64}], "auto", "auto", WorkerPlan(3, 4, 1)),
        ([{"CPU": 16, "GPU": 2}], "cuda:all", "auto", WorkerPlan(2, 8, 1)),
        ([{"CPU": 16, "GPU": 2}], "CPU", "auto", WorkerPlan(2, 8, 0)),
        ([{"CPU": 16, "GPU": 2}], "auto", "openvino", WorkerPlan(2, 8, 0)),
    ],
)
def test_plan_workers_partitions_cluster_resources(node_resources, device, backend, expected):
    assert plan_workers(node_resources, device, backend) == expected


@pytest.mark.parametrize("device", ["cuda", "cuda:all"])
def test_plan_workers_does_not_fall_back_from_cuda_to_cpu(device):
    with pytest.raises(UnavailableError, match="no GPU"):
        plan_workers([{"CPU": 8}], device, "auto")


@pytest.mark.parametrize("device", ["cuda:1", 0, [0, 1]])
def test_plan_workers_rejects_gpu_indices(device):
    with pytest.raises(OptionError, match="Ray assigns the GPUs"):
        plan_workers([{"CPU": 8, "GPU": 2}], device, "auto")

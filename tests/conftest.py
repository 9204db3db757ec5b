"""Pytest options, marker handling and the fixtures that all test directories share."""

import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import trtship
from tests import networks
from tests.doubles.driver import SITE_DIRECTORY, build_test_driver, install_test_doubles
from tests.synthetic_images import write_images
from trtship.cli import main
from trtship.runtime.backends import speed
from trtship.runtime.cuda.driver import find_local_gpu

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

DATA_DIRECTORY = Path(os.environ.get("TRTSHIP_DATA") or "../shared/data").resolve()


def pytest_addoption(parser):
    parser.addoption("--test-driver", action="store_true", help="run only the CUDA tests, on tests/doubles/libcuda.c")


def pytest_configure(config):
    if not config.getoption("--test-driver"):
        return
    sys.path.insert(0, str(SITE_DIRECTORY))
    if not hasattr(config, "workerinput"):  # a pytest-xdist worker inherits the driver's path in its environment
        directory = tempfile.TemporaryDirectory()
        config.add_cleanup(directory.cleanup)
        build_test_driver(directory.name)
        install_test_doubles(directory.name)


def pytest_collection_modifyitems(config, items):
    """Select the test driver's tests only with `--test-driver`, because it makes a GPU visible to the whole process."""

    def is_selected(item):
        markers = {marker.name for marker in item.iter_markers()}
        if config.getoption("--test-driver"):
            return "gpu" not in markers and bool(markers & {"cuda", "test_driver"})
        return "test_driver" not in markers and ("cuda" not in markers or bool(find_local_gpu()))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    # The longest tests start first, so that no worker is left with one of them at the end.
    items[:] = sorted(filter(is_selected, items), key=lambda item: item.path.name != "test_convergence.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not find_local_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("real_data") and not DATA_DIRECTORY.is_dir():
        pytest.skip("needs real weights and images: set TRTSHIP_DATA")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Redirect trtship's cache to a temporary directory, but keep using the existing Hugging Face cache."""
    from huggingface_hub.constants import HF_HOME

    with mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")), HF_HOME=HF_HOME):
        yield


@pytest.fixture(scope="session", autouse=True)
def stubbed_network_timings():
    """Report INT8 as the faster precision, because real timings of tiny networks are nondeterministic."""

    def time_networks(pipelines, *_):
        return {precision: {1: 1.0 if precision == "int8" else 2.0} for precision in pipelines}

    with mock.patch.object(speed, "time_networks", time_networks):
        yield


@pytest.fixture(autouse=True)
def core_limit(request, monkeypatch):
    """Limit each xdist worker to one core to avoid spin-wait contention, except in the runtime and serving tests."""
    if "PYTEST_XDIST_WORKER" in os.environ and not {"runtime", "serving"} & set(request.path.parts[-3:]):
        monkeypatch.setenv("TRTSHIP_CORES", "1")


@pytest.fixture(scope="session")
def data():
    """The directory of real weights and datasets."""
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A directory of 32 synthetic JPEG files, named 000.jpg to 031.jpg."""
    return write_images(tmp_path_factory.mktemp("images"), 32)


@pytest.fixture(scope="session")
def classifier_bundle(tmp_path_factory, images):
    path = tmp_path_factory.mktemp("bundles") / "classifier.bundle"
    return trtship.convert(
        networks.create_classifier(),
        path,
        calibration=images,
        size=32,
        normalization="imagenet",
        labels=networks.CLASSES,
    ).path


@pytest.fixture(scope="session")
def detector_bundle(tmp_path_factory, images):
    directory = tmp_path_factory.mktemp("bundles")
    checkpoint = {"model": networks.create_detector(), "opt": {"imgsz": 96}}
    checkpoint_path = networks.save_as_yolov5(checkpoint, directory / "best.pt")
    return trtship.convert(checkpoint_path, directory / "detector.bundle", calibration=images).path


@pytest.fixture
def bundle(classifier_bundle, tmp_path):
    """A copy of `classifier_bundle` that the test may modify."""
    return Path(shutil.copytree(classifier_bundle, tmp_path / "copy.bundle"))


@pytest.fixture
def snapshot():
    """A function that maps each path under a directory to the file's content, or to False if it is not a file."""
    return lambda directory: {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def cli(capfd):
    """A function that runs a trtship command in this process and returns (exit status, stdout, stderr)."""

    def run_command(*arguments):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capfd.readouterr()

    yield run_command
    logger = logging.getLogger("trtship")
    logger.handlers, logger.propagate = [], True

import pytest

import trtship
from tests import networks
from tests.serving.servers import ServerProcess


@pytest.fixture(scope="session")
def server(detector_bundle):
    with ServerProcess(detector_bundle, "--max-body", 1, "--max-queue", 8) as server_process:
        yield server_process


@pytest.fixture(scope="session")
def detector(detector_bundle):
    with trtship.load(detector_bundle) as model:
        yield model


@pytest.fixture(scope="session")
def classifier_server(classifier_bundle):
    with ServerProcess(classifier_bundle) as server_process:
        yield server_process


@pytest.fixture(scope="session")
def raw_server(tmp_path_factory):
    path = tmp_path_factory.mktemp("bundles") / "raw.bundle"
    trtship.convert(networks.create_classifier(), path, size=32, normalization="imagenet", task="raw")
    with ServerProcess(path) as server_process:
        yield server_process


@pytest.fixture(scope="session")
def cascade_server(detector_bundle, classifier_bundle):
    flags = ("--screen", classifier_bundle, "--screen-label", "fire", "--screen-threshold", 1)
    with ServerProcess(detector_bundle, *flags, "--name", "cascade") as server_process:
        yield server_process

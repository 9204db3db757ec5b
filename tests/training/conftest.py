import itertools
from contextlib import contextmanager
from unittest import mock

import pytest
from torch import nn

import trtship
from tests.synthetic_images import write_shape_dataset
from trtship.bundle import Task
from trtship.models.architectures import ARCHITECTURES, Architecture
from trtship.training import trainer


def build_tiny_classifier(labels, size):
    layers = (nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(8, len(labels)))


@pytest.fixture
def tiny_architecture(monkeypatch):
    """A small classifier, registered under the name "tiny"."""
    architecture = Architecture(Task.CLASSIFY, build_tiny_classifier, None, default_size=32)
    monkeypatch.setitem(ARCHITECTURES, "tiny", architecture)
    return architecture


@pytest.fixture(scope="session")
def shape_dataset(tmp_path_factory):
    return write_shape_dataset(tmp_path_factory.mktemp("shapes"), range(20), boxes=False)


@pytest.fixture
def tiny_trainer(tiny_architecture, shape_dataset, tmp_path):
    """A function that trains the tiny classifier, with 3 steps per epoch, and writes the checkpoint in `tmp_path`."""

    def train_classifier(filename="model.safetensors", **options):
        defaults = {"epochs": 2, "batch": 6, "device": "cpu"}
        return trtship.train("tiny", shape_dataset, tmp_path / filename, **defaults | options)

    return train_classifier


@pytest.fixture
def step_counter():
    """A context manager that saves the state after every step, and yields a counter of the steps that were started.

    It raises KeyboardInterrupt at the start of step `interrupt_step`.
    """

    @contextmanager
    def count_steps(interrupt_step=None):
        run_step, counter = trainer._FoldTrainer._run_step, itertools.count()

        def run_counted_step(*arguments):
            if next(counter) == interrupt_step:
                raise KeyboardInterrupt
            return run_step(*arguments)

        with (
            mock.patch.object(trainer._FoldTrainer, "_run_step", run_counted_step),
            mock.patch.object(trainer, "_SAVE_INTERVAL_SECONDS", 0),
        ):
            yield counter

    return count_steps

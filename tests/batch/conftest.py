import os
import shutil
import sys
import tarfile

import pytest

from tests.batch.archive_builders import summarize_inputs
from trtship.batch import jsonl_writer
from trtship.runtime import Model


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stdin_reader(monkeypatch):
    """A function that pipes bytes to standard input, and returns `summarize_inputs("-")`."""

    def read_from_pipe(content):
        read_descriptor, write_descriptor = os.pipe()
        os.write(write_descriptor, content)
        os.close(write_descriptor)
        with os.fdopen(read_descriptor) as file:
            monkeypatch.setattr(sys, "stdin", file)
            return summarize_inputs("-")

    return read_from_pipe


@pytest.fixture
def input_files(images, tmp_path):
    """The directory `in` and the archive `in.tar`, with 32 files each. `in/001.jpg` is not an image."""
    shutil.copytree(images, tmp_path / "in")
    (tmp_path / "in/001.jpg").write_text("<html>")
    with tarfile.open(tmp_path / "in.tar", "w") as archive:
        archive.add(images, "packed")


@pytest.fixture
def predict_command(cli, classifier_bundle, input_files, monkeypatch, tmp_path):
    """A function that runs `predict` on `input_files`, and raises KeyboardInterrupt after `interrupt_after` rows.

    It returns the JSON Lines output and the number of images submitted to the model.
    """

    def run_predict(*options, interrupt_after=None):
        requests, start_request, predict_inputs = [], Model._start_request, jsonl_writer.predict_inputs

        def record_request(*arguments, **keywords):
            requests.append(1)
            return start_request(*arguments, **keywords)

        def predict_until_interrupt(*arguments):
            for index, prediction in enumerate(predict_inputs(*arguments)):
                if index == interrupt_after:
                    raise KeyboardInterrupt
                yield prediction

        with monkeypatch.context() as patch:
            patch.setattr(Model, "_start_request", record_request)
            patch.setattr(jsonl_writer, "predict_inputs", predict_until_interrupt)
            status, stdout, _ = cli("predict", classifier_bundle, "in", "in.tar", *options)
        assert bool(status) == (interrupt_after is not None)
        return (tmp_path / "out").read_text() if "-o" in options and not status else stdout, len(requests)

    return run_predict

"""Manifest parsing, file verification and atomic bundle updates."""

import json
import resource
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.networks import HEAD
from trtship.bundle import (
    Bundle,
    DecodedBoxHead,
    InputSpec,
    Manifest,
    ModelSpec,
    SourceRecord,
    atomic,
    create_bundle,
    update_bundle,
)
from trtship.errors import BundleError

MANIFEST = Manifest(ModelSpec(("a",), InputSpec.for_yolo(64), HEAD), SourceRecord(None, None))


@pytest.fixture(params=["exchange", "two renames"])
def bundle_path(request, tmp_path, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(atomic, "_exchange_paths", lambda *_: False)
    with create_bundle(tmp_path / "a.bundle", MANIFEST) as writer:
        writer.add_file("model.onnx", b"weights", made_from=None)
        writer.add_file("model.int8.onnx", b"scales", made_from="model.onnx")
        writer.add_file("calibration.json", b"{}", made_from="model.int8.onnx")
    return writer.path


@given(st.lists(st.text(), min_size=1), st.sampled_from([None, HEAD, DecodedBoxHead(9, True, False)]))
def test_manifest_round_trips_through_json(labels, head):
    manifest = Manifest(ModelSpec(tuple(labels), InputSpec.for_yolo(64), head), SourceRecord("./a.pt", None))
    assert Manifest.from_dict(json.loads(manifest.to_json())) == manifest


@given(st.data(), st.sampled_from([None, -1, 1.5, "x", [], [1], {}, True]))
def test_manifest_with_a_mutated_field_round_trips_or_raises_value_error(data, replacement):
    content = container = json.loads(MANIFEST.to_json())
    while True:
        key = data.draw(st.sampled_from(list(container) if isinstance(container, dict) else range(len(container))))
        if not (isinstance(container[key], dict | list) and container[key] and data.draw(st.booleans())):
            break
        container = container[key]
    container[key] = replacement
    try:
        parsed = Manifest.from_dict(content)
    except ValueError as error:
        assert str(error)
    else:
        assert Manifest.from_dict(json.loads(parsed.to_json())) == parsed


def test_add_file_removes_files_derived_from_the_old_content(bundle_path):
    with update_bundle(bundle_path) as writer:
        writer.add_file("model.onnx", b"other weights", made_from=None)
    assert sorted(item.name for item in bundle_path.iterdir()) == ["manifest.json", "model.onnx"]
    assert Bundle.open(bundle_path).read("model.onnx") == b"other weights"


def test_update_bundle_rolls_back_on_keyboard_interrupt(bundle_path, snapshot):
    initial_files = snapshot(bundle_path.parent)
    with pytest.raises(KeyboardInterrupt), update_bundle(bundle_path) as writer:
        writer.add_file("model.onnx", b"other weights", made_from=None)
        raise KeyboardInterrupt
    assert snapshot(bundle_path.parent) == initial_files


def test_update_bundle_removes_the_staging_directory_of_a_killed_process(bundle_path, snapshot):
    initial_files = snapshot(bundle_path.parent)
    script = """
import os, sys
from trtship.bundle import update_bundle
with update_bundle(sys.argv[1]) as writer:
    writer.add_file("model.onnx", b"other weights", made_from=None)
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, bundle_path]).returncode == -signal.SIGKILL
    assert snapshot(bundle_path.parent).items() > initial_files.items()
    with update_bundle(bundle_path):
        pass
    assert snapshot(bundle_path.parent) == initial_files


def test_update_bundle_rolls_back_when_the_disk_is_full(bundle_path, snapshot):
    initial_files, limits = snapshot(bundle_path.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.raises(BundleError, match=r"Nothing was changed\. Free disk space"),
        update_bundle(bundle_path) as writer,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
        try:
            writer.add_file("model.onnx", bytes(2 << 20), made_from=None)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(bundle_path.parent) == initial_files


def test_update_bundle_rejects_concurrent_modification(bundle_path):
    with (
        pytest.raises(BundleError, match="Another process modified"),
        update_bundle(bundle_path),
        update_bundle(bundle_path) as inner_writer,
    ):
        inner_writer.add_file("model.onnx", b"other weights", made_from=None)
    assert Bundle.open(bundle_path).read("model.onnx") == b"other weights"


def test_create_bundle_preserves_user_files(bundle_path):
    (bundle_path / "notes.txt").write_text("user content")
    with create_bundle(bundle_path, MANIFEST):
        pass
    assert sorted(item.name for item in bundle_path.iterdir()) == ["manifest.json", "notes.txt"]


def test_create_bundle_rejects_a_non_bundle_directory(tmp_path):
    (tmp_path / "model.onnx").write_text("user content")
    with (
        pytest.raises(BundleError, match="is not a bundle, so it was not overwritten"),
        create_bundle(tmp_path, MANIFEST),
    ):
        pass
    assert (tmp_path / "model.onnx").read_text() == "user content"


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda text: text[:100], "is corrupt"),
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "Upgrade trtship"),
        (lambda text: text.replace('"size": 64', '"size": "64"'), r"corrupt: Expected `int.*preprocessing\.size"),
        (lambda text: text.replace('"size": 64', '"size": 64, "gamma": 2'), r"field `gamma`.*Upgrade trtship"),
        (lambda text: text.replace('"kind": "anchors"', '"kind": "masks"'), r"'masks'.*Upgrade trtship"),
        (lambda text: text.replace('"letterbox"', '"tile"'), r"'tile'.*Upgrade trtship"),
        (lambda text: text.replace('"model.onnx"', '"../model.onnx"'), "not a valid bundle file name"),
    ],
)
def test_open_reports_corrupt_or_unsupported_manifest(bundle_path, mutate, message):
    (bundle_path / "manifest.json").write_text(mutate((bundle_path / "manifest.json").read_text()))
    with pytest.raises(BundleError, match=message):
        Bundle.open(bundle_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"sca", "is truncated to 3 of 6 bytes"), (b"SCALES", "does not match its hash")],
)
def test_read_rejects_corrupt_file(bundle_path, content, message):
    (bundle_path / "model.int8.onnx").write_bytes(content)
    with pytest.raises(BundleError, match=message) as error_info:
        Bundle.open(bundle_path).read("model.int8.onnx")
    assert "trtship calibrate" in error_info.value.remedy


def test_read_rejects_file_derived_from_a_replaced_file(bundle_path):
    with update_bundle(bundle_path) as writer:
        writer.update_record("model.onnx", sha256="0" * 64)
    with pytest.raises(BundleError, match="is stale"):
        Bundle.open(bundle_path).read("model.int8.onnx")

"""`auto` selects INT8 only where it was measured to be faster."""

import json
from unittest import mock

import pytest

import trtship
from trtship.bundle import Bundle, Precision
from trtship.runtime.backends import speed
from trtship.runtime.backends.speed import time_networks


@pytest.fixture
def int8_latency_setter(monkeypatch, tmp_path):
    """Call it with INT8's latency; other precisions take 1 ms. It returns the mock of `time_networks`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def set_latency(milliseconds):
        timer = mock.Mock(
            side_effect=lambda pipelines, _: {name: {1: milliseconds if name == "int8" else 1.0} for name in pipelines}
        )
        monkeypatch.setattr(speed, "time_networks", timer)
        return timer

    return set_latency


def load_execution_config(bundle, **options):
    with trtship.load(bundle, device="cpu", **options) as model:
        return model.choice


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_auto_uses_recorded_timing_on_same_cpu(bundle, images, cli, int8_latency_setter, backend):
    timer = int8_latency_setter(0.97)
    assert load_execution_config(bundle, backend=backend).precision == "int8" and not timer.called
    trtship.check(bundle, images)
    timer.reset_mock()
    config = load_execution_config(bundle, backend=backend)
    assert config.precision == "fp32" and "no faster than fp32 here: 0.97 ms" in config.passed_over[0]
    assert load_execution_config(bundle, backend=backend, precision="int8").precision == "int8" and not timer.called
    assert json.loads(cli("inspect", bundle, "--json")[1])["defaults"][backend] == "fp32"


@pytest.mark.parametrize(("int8_latency", "expected"), [(0.5, "int8"), (1.5, "fp32")])
def test_load_times_different_cpu_once_and_caches_result(
    bundle, int8_latency_setter, monkeypatch, snapshot, int8_latency, expected
):
    timer, before = int8_latency_setter(int8_latency), snapshot(bundle)
    monkeypatch.setattr(speed, "get_cpu_model", lambda: "another CPU")
    assert [load_execution_config(bundle).precision for _ in range(2)] == [expected] * 2
    assert timer.call_count == 1 and snapshot(bundle) == before


def test_time_networks_measures_batch_1_and_max_batch(classifier_bundle):
    with trtship.load(classifier_bundle, backend="onnxruntime", device="cpu", exact=True) as model:
        model.pipeline.max_batch = 3
        latencies = time_networks(
            {Precision.INT8: model.pipeline}, Bundle.open(classifier_bundle).manifest.description.preprocessing
        )
    assert list(latencies[Precision.INT8]) == [1, 3]

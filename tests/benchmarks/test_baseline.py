"""Reading a baseline and detecting regressions, on synthetic results."""

import json
import math
from dataclasses import asdict

import pytest

from tests.benchmarks.results import create_result
from trtship.benchmarks.baseline import Baseline
from trtship.errors import OptionError

HARDWARE = {"cpu": "baseline cpu"}
SETTINGS = {"model": "model hash", "images": "images hash", "dataset": "dataset hash"}
TIMING_JSON = {"calls": 1, "p50_ms": 2.0, "p95_ms": 2.0, "p99_ms": 2.0, "images_per_second": 500.0}
RELEASE_0_5_0_ROW = {
    "backend": "onnxruntime",
    "precision": "int8",
    "device": "cpu",
    "remark": "",
    "end_to_end": {"1": TIMING_JSON},
    "network": {"1": TIMING_JSON},
    "speedup": 3.0,
    "memory": {"host_mib": 90.0, "gpu_mib": None},
    "accuracy": 79.0,
    "accuracy_change": -1.0,
}


@pytest.fixture
def baseline_path(tmp_path):
    results = [create_result("pytorch fp32", 10, 80), create_result("tensorrt int8", 2, 80, gpu_mib=200)]
    path = tmp_path / "baseline.json"
    path.write_text(json.dumps({"rows": list(map(asdict, results)), "hardware": HARDWARE, "settings": SETTINGS}))
    return path


@pytest.mark.parametrize(
    ("eager_ms", "current", "model_hash", "expected"),
    [
        (10, create_result("tensorrt int8", 2.4, 79.5, host_mib=120), "model hash", None),
        (10, create_result("tensorrt int8", 2.6, 80), "model hash", "batch size 1 increased from 2.00 ms to 2.60 ms"),
        (20, create_result("tensorrt int8", 4, 80), "model hash", None),  # the whole machine is 2x slower
        (20, create_result("tensorrt int8", 4, 80), "different hash", "to 4.00 ms"),
        (5, create_result("tensorrt int8", 2, 80), "model hash", None),
        (10, create_result("tensorrt int8", 2, 79.4), "model hash", "dropped by 0.60 points, from 80.00 to 79.40"),
        (10, create_result("tensorrt int8", 2, 80, host_mib=130), "model hash", "host memory increased from 100 MiB"),
        (10, create_result("tensorrt int8", 2, 80, gpu_mib=260), "model hash", "GPU memory increased from 200 MiB"),
        (10, create_result("tensorrt fp16", 2, 80), "model hash", "tensorrt int8: in the baseline, but missing"),
    ],
)
def test_find_regressions_applies_tolerance_and_max_drop(baseline_path, eager_ms, current, model_hash, expected):
    results, settings = [create_result("pytorch fp32", eager_ms, 80), current], SETTINGS | {"model": model_hash}
    baseline = Baseline.from_file(baseline_path)
    regressions = list(baseline.find_regressions(results, settings, tolerance=0.25, max_drop=0.5))
    assert [expected in regression for regression in regressions] == ([True] if expected else [])


@pytest.mark.parametrize(
    ("hardware", "changed_settings", "message"),
    [
        ({"cpu": "different cpu"}, {}, "different hardware: expected cpu 'baseline cpu', got 'different cpu'"),
        (HARDWARE, {"images": "different hash"}, "timed on different images"),
        (HARDWARE, {"dataset": "different hash"}, "evaluated on a different dataset"),
        (HARDWARE, {"dataset": None}, "this run has no dataset. Pass the baseline's dataset as --data"),
    ],
)
def test_check_comparable_rejects_different_hardware_or_inputs(baseline_path, hardware, changed_settings, message):
    with pytest.raises(OptionError, match=message):
        Baseline.from_file(baseline_path).check_comparable(hardware, SETTINGS | changed_settings, 0.25)


def test_infinite_tolerance_allows_different_hardware(baseline_path):
    Baseline.from_file(baseline_path).check_comparable({"cpu": "different cpu"}, SETTINGS, math.inf)


def test_release_0_5_0_row_round_trips(baseline_path):
    baseline_path.write_text(json.dumps({"rows": [RELEASE_0_5_0_ROW], "hardware": HARDWARE, "settings": SETTINGS}))
    (result,) = Baseline.from_file(baseline_path).results
    assert json.loads(json.dumps(asdict(result))) == RELEASE_0_5_0_ROW


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_from_file_accepts_windows_encodings(baseline_path, encoding):
    expected = Baseline.from_file(baseline_path)
    baseline_path.write_text(baseline_path.read_text() + "\r\n", encoding)
    assert Baseline.from_file(baseline_path) == expected


@pytest.mark.parametrize("content", ["", "[]", '{"rows": []}', '{"rows": [{"backend": 1}]}', "<html>"])
def test_bench_rejects_invalid_baseline_file(cli, classifier_bundle, baseline_path, content):
    baseline_path.write_text(content)
    status, _, stderr = cli("bench", classifier_bundle, "--baseline", baseline_path)
    assert status == 1 and f"Cannot read baseline {baseline_path} as a JSON benchmark report" in stderr

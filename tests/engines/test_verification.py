"""Building on the GPU: verification, timing and fallbacks. The TensorRT test double lets tests corrupt outputs."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trtship
from tests.synthetic_images import create_scene
from trtship.bundle import Bundle, update_bundle
from trtship.engines import builder
from trtship.engines.builder import build
from trtship.errors import BuildError, IncompleteBuildError, UnavailableError
from trtship.runtime.backends import speed

FP16_PLAN, INT8_PLAN = (f"engines/{precision}.sm75.tensorrt.plan" for precision in ("fp16", "int8"))

pytestmark = pytest.mark.test_driver


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def output_corruptor(monkeypatch):
    """A function that makes every engine add an offset to its outputs at the batch sizes passed to it."""
    import tensorrt

    def corrupt_outputs_at(*batch_sizes):
        def run_network(engine, input_shape, addresses, capacities):
            unpatched_function(engine, input_shape, addresses, capacities)
            if input_shape[0] in batch_sizes:
                np.ctypeslib.as_array((tensorrt.ctypes.c_float * 3).from_address(addresses["scores"]))[:] += (9, -9, 9)

        unpatched_function = tensorrt._run_network
        monkeypatch.setattr(tensorrt, "_run_network", run_network)

    return corrupt_outputs_at


def get_source_graph(bundle, plan):
    files = Bundle.open(bundle).manifest.files
    return next(name for name, file in files.items() if file.sha256 == files[plan].made_from)


def clear_verification(bundle):
    """Remove the verification and timing records, as for engines that were built on a machine without this GPU."""
    with update_bundle(bundle) as writer:
        for plan in (FP16_PLAN, INT8_PLAN):
            writer.update_record(plan, verification=None, timings=())


def test_build_verifies_and_times_without_pytorch_or_the_onnx_tools(detector_bundle, tmp_path):
    clear_verification(bundle := shutil.copytree(detector_bundle, tmp_path / "bundle"))
    script = """
import sys, tensorrt  # first, so that the test double can import its dependencies
assert "torch" not in sys.modules
sys.modules.update(dict.fromkeys(["torch", "onnxruntime", "openvino", "skimage", "trtship.graphs"]))
from trtship.cli import main
main(["build", sys.argv[1], "--max-batch", "2", "--json"])
"""
    output = subprocess.check_output([sys.executable, "-c", script, bundle], cwd=Path(__file__).parents[2])
    files = json.loads(output)["files"]
    for plan, graph in ((FP16_PLAN, "model.fp16.onnx"), (INT8_PLAN, "model.int8.onnx")):
        record = files[plan]
        assert record["verification"]["hardware"] == "test driver"
        assert 0 < record["verification"]["error"] < files[graph]["error_limit"] / 2
        assert list(record["timings"][0]["milliseconds"]) == ["1", "2"]
        assert record["bindings"]["input"]["dtype"] == record["bindings"]["outputs"]["level0"][0]["dtype"] == "float16"


def test_batch_size_1_uses_dedicated_profile(classifier_bundle):
    with trtship.load(classifier_bundle, backend="tensorrt") as model:
        model.warm_up()
        contexts = model.pipeline._slots.resources[0]._network._contexts
        optimal_sizes = {
            size: context.engine.profiles[context.active_optimization_profile].optimum[0]
            for size, context in contexts.items()
        }
    assert optimal_sizes == {1: 1, 2: 32, 4: 32, 8: 32, 16: 32, 32: 32}


@pytest.mark.parametrize("batch_size", [1, 4])
def test_build_discards_engine_that_fails_verification_in_either_profile(
    bundle, output_corruptor, snapshot, batch_size
):
    before = snapshot(bundle / "engines")
    output_corruptor(batch_size)
    with pytest.raises(IncompleteBuildError, match=r"differs from the reference outputs by \d+"):
        build(bundle, max_batch=4)
    assert snapshot(bundle / "engines") == before


def test_load_verifies_unverified_engine(bundle, output_corruptor):
    clear_verification(bundle)
    output_corruptor(1)
    with pytest.raises(UnavailableError, match="differs from the reference outputs"):
        trtship.load(bundle, backend="tensorrt", precision="fp16")
    with trtship.load(bundle) as model:
        assert model.choice.device == "cpu"


def test_build_verifies_up_to_date_engine_without_compiling(bundle, monkeypatch):
    clear_verification(bundle)
    monkeypatch.delattr(builder, "compile_engine")
    build(bundle)
    assert all(Bundle.open(bundle).manifest.files[plan].verification for plan in (FP16_PLAN, INT8_PLAN))


def test_load_rejects_unexpected_tensor_format(bundle, monkeypatch):
    import tensorrt

    monkeypatch.setattr(tensorrt.ICudaEngine, "get_tensor_format", lambda *_: tensorrt.TensorFormat.LINEAR)
    with pytest.raises(UnavailableError, match="expected float16 hwc8"):
        trtship.load(bundle, backend="tensorrt", precision="fp16")
    build(bundle, precision="fp16")
    assert get_source_graph(bundle, FP16_PLAN) == "model.fp16.onnx"


def test_int8_falls_back_to_fp32_scales(bundle, monkeypatch):
    def compile_engine(onnx, filename, *arguments):
        if "fp32_scales" not in filename:
            raise BuildError("no tactic")
        return unpatched_function(onnx, filename, *arguments)

    with trtship.load(bundle, backend="tensorrt", precision="int8") as model:
        expected = model.predict(create_scene(0))
    unpatched_function = builder.compile_engine
    monkeypatch.setattr(builder, "compile_engine", compile_engine)
    build(bundle, precision="int8", force=True)
    assert get_source_graph(bundle, INT8_PLAN) == "model.int8.fp32_scales.onnx"
    with trtship.load(bundle, backend="tensorrt", precision="int8") as model:
        assert model.predict(create_scene(0)).confidence == pytest.approx(expected.confidence, abs=0.02)


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("int8_times", "expected"), [({1: 1.1, 32: 5.0}, "int8"), ({1: 1.5, 32: 9.0}, "fp16")])
def test_auto_selects_faster_precision(bundle, monkeypatch, recorded, int8_times, expected):
    monkeypatch.setattr(speed, "time_networks", lambda *_: {"int8": int8_times, "fp16": {1: 1.0, 32: 10.0}})
    (build if recorded else clear_verification)(bundle)
    with trtship.load(bundle) as model:
        assert (model.choice.backend, model.choice.precision) == ("tensorrt", expected)


def test_format_1_bundle_builds_and_runs_with_float32_bindings(tmp_path, caplog):
    released_bundle = Path(__file__).parents[1] / "bundle/released/0.4.0"
    build(bundle := shutil.copytree(released_bundle, tmp_path / "bundle"), precision="fp16", max_batch=1)
    assert "has no reference outputs" in caplog.text and get_source_graph(bundle, FP16_PLAN) == "model.fp16.onnx"
    labels, scores = json.loads((released_bundle / "answers.json").read_text())["onnxruntime fp16"]
    with trtship.load(bundle, backend="tensorrt") as model:
        result = model.predict(create_scene(0), max_detections=3)
    assert result.labels[0] == labels[0] and result.confidence.tolist() == pytest.approx(scores, abs=0.02)

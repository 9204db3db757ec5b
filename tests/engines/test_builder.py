import json
import logging
import shutil

import pytest

import trtship
from benchmarks.engine_traffic import measure_traffic
from tests import networks
from tests.synthetic_images import write_images
from trtship.bundle import Bundle, Precision, update_bundle
from trtship.calibration.workflow import calibrate
from trtship.engines import builder
from trtship.engines.builder import build
from trtship.engines.targets import parse_target
from trtship.errors import BuildError, IncompleteBuildError, OptionError
from trtship.runtime.backends.tensorrt_library import load_library

FP16_PLAN, INT8_PLAN = (f"engines/{precision}.sm86.tensorrt_rtx.plan" for precision in ("fp16", "int8"))


@pytest.mark.parametrize(
    ("target", "sm"), [("rtx2080ti", 75), ("RTX 2080 Ti", 75), ("sm_86", 86), ("8.9", 89), ("sm120", 120)]
)
def test_parse_target_returns_compute_capability(target, sm):
    assert parse_target(target) == sm


def test_build_rejects_unknown_or_unsupported_target(bundle):
    with pytest.raises(OptionError, match="such as rtx2080ti"):
        build(bundle, target="voodoo2")
    with pytest.raises(BuildError, match="builds for sm75"):
        build(bundle, target="sm61")


@pytest.mark.parametrize("task", ["classifier", "detector"])
def test_build_writes_valid_tensorrt_rtx_plans(request, tmp_path, task):
    import tensorrt_rtx

    path = shutil.copytree(request.getfixturevalue(f"{task}_bundle"), tmp_path / "bundle")
    build(path, target="rtx3080")
    plans = [Bundle.open(path).read(name) for name in (FP16_PLAN, INT8_PLAN)]
    assert plans[0] != plans[1]
    runtime = tensorrt_rtx.Runtime(load_library("tensorrt_rtx").logger)

    def is_malformed(plan):
        diagnostics = runtime.get_engine_validity(plan[: runtime.engine_header_size])[1]
        return bool(diagnostics & int(tensorrt_rtx.EngineInvalidityDiagnostics.MALFORMED_ENGINE))

    assert [is_malformed(plan) for plan in (*plans, plans[0][8:])] == [False, False, True]
    assert all(b"sm86" in plan for plan in plans)


def test_build_rebuilds_only_stale_engines(bundle, tmp_path, caplog):
    def build_and_list_plans(**options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "trtship"):
            build(bundle, target="sm86", **options)
        return [name for name in (FP16_PLAN, INT8_PLAN) if f"Built {name}" in caplog.text]

    assert build_and_list_plans() == [FP16_PLAN, INT8_PLAN]
    assert build_and_list_plans() == []
    assert build_and_list_plans(max_batch=2, precision="fp16") == [FP16_PLAN]
    assert build_and_list_plans() == [FP16_PLAN]
    (bundle / INT8_PLAN).write_bytes(b"")
    assert build_and_list_plans() == [INT8_PLAN]
    calibrate(bundle, write_images(tmp_path / "others", 8, first_seed=50))
    assert not (bundle / INT8_PLAN).exists()
    assert build_and_list_plans() == [INT8_PLAN]
    modified_model = networks.create_classifier()
    modified_model.head.bias.data[0] += 1
    trtship.convert(modified_model, bundle, size=32, normalization="imagenet")
    assert not list(bundle.glob("engines/*.sm86.*")) and not list(bundle.glob("*int8*"))
    with pytest.raises(BuildError, match="has no INT8 model"):
        build_and_list_plans(precision="int8")


def test_build_error_includes_onnx_parser_error(bundle, snapshot):
    graph = networks.GraphBuilder()
    with update_bundle(bundle) as writer:
        writer.add_file("model.fp16.onnx", graph.serialize(graph.add("Det", "images")), made_from="model.onnx")
    before = snapshot(bundle)
    with pytest.raises(BuildError, match=r"Det node 'n0'"):
        build(bundle, target="sm75")
    assert snapshot(bundle) == before


def test_tensorrt_rtx_writes_no_int8_plan_for_sm75(bundle, cli):
    status, stdout, stderr = cli("build", bundle, "--target", "rtx2080ti", "--json")
    contents = json.loads(stdout)
    assert [name for name in contents["files"] if ".sm75." in name] == ["engines/fp16.sm75.tensorrt_rtx.plan"]
    assert (status, contents["defaults"]["tensorrt"]) == (0, "fp16") and "[tensorrt]" in stderr
    with pytest.raises(BuildError, match=r"no INT8 kernels for sm75.*trtship build"):
        build(bundle, precision="int8", target="rtx2080ti")


def test_failed_int8_build_keeps_other_files(cli, detector_bundle, images, tmp_path, monkeypatch):
    def compile_engine(onnx, filename, *arguments):
        compiled_files.append(filename)
        if "int8" in filename:
            raise BuildError(f"no tactic for {filename}")
        return real_compile_engine(onnx, filename, *arguments)

    compiled_files, real_compile_engine = [], builder.compile_engine
    monkeypatch.setattr(builder, "compile_engine", compile_engine)
    options = ("-o", tmp_path / "b", "--calibration", images, "--target", "sm86", "--json")
    status, stdout, stderr = cli("convert", detector_bundle.with_name("best.pt"), *options)
    assert status == 1 and "no tactic for model.int8.engine.onnx" in stderr and "All other files were written" in stderr
    assert compiled_files[1:] == ["model.int8.engine.onnx", "model.int8.onnx", "model.int8.fp32_scales.onnx"]
    contents = json.loads(stdout)
    assert {FP16_PLAN, "calibration.json", "model.int8.onnx"} <= contents["files"].keys() and INT8_PLAN not in contents[
        "files"
    ]
    assert len(contents["checks"]) == 4
    with pytest.raises(IncompleteBuildError):
        build(tmp_path / "b", target="sm89")
    assert (tmp_path / "b/engines/fp16.sm89.tensorrt_rtx.plan").exists()


@pytest.mark.parametrize("in_triton", [False, True])
def test_float32_io_builds_from_the_documented_graph(bundle, monkeypatch, in_triton):
    def get_input_type():
        return Bundle.open(bundle).manifest.get_bindings(FP16_PLAN).input.dtype

    build(bundle, precision="fp16", target="sm86")
    assert get_input_type() == "float16"
    if in_triton:
        monkeypatch.setenv("TRITON_SERVER_VERSION", "2.60.0")
    build(bundle, precision="fp16", target="sm86", float32_io=not in_triton)
    assert get_input_type() == "float32"


def test_engine_graphs_reduce_memory_traffic_on_sm75(tmp_path):
    bundle = trtship.convert(networks.create_detector(width=16), tmp_path / "b", size=96)
    turing, default, documented = (
        measure_traffic(bundle, f"model.fp16{variant}.onnx", Precision.FP16, 75).megabytes
        for variant in (".turing", ".engine", "")
    )
    assert turing < 0.95 * default < 0.85 * documented

import shutil

import pytest

import trtship
from tests.synthetic_images import write_images
from trtship.bundle import Bundle
from trtship.engines.builder import build
from trtship.engines.targets import can_build_locally
from trtship.evaluation.agreement import COMPARISON_OPTIONS, compute_agreement
from trtship.evaluation.inference import predict_all
from trtship.runtime.backends import tensorrt
from trtship.runtime.cuda.driver import Gpu, find_local_gpu

PLAN_FILE = "engines/fp16.sm75.tensorrt_rtx.plan"
RTX_ONLY = ["tensorrt_rtx"]


@pytest.mark.parametrize(
    ("sm", "libraries", "version", "corrupt_plan", "message"),
    [
        (89, RTX_ONLY, None, None, r"built for sm75, but this GPU is sm89\. Run: trtship build .*fp16"),
        (75, RTX_ONLY, "9.9", None, r"built with tensorrt_rtx [\d.]+, but 9\.9 is installed\. Run: trtship build"),
        (75, ["tensorrt"], None, None, r"tensorrt_rtx, which is not installed\. Run: trtship build"),
        (75, [], None, None, r"not installed\. Run: pip install '.\[rtx\]'"),
        (75, RTX_ONLY, None, lambda plan: b"", r"is empty\. .*trtship build .* --target sm75"),
        (75, RTX_ONLY, None, lambda plan: plan[: len(plan) // 2], r"is truncated to .*trtship build"),
        (75, RTX_ONLY, None, lambda plan: plan[::-1], r"does not match its hash.*trtship build"),
    ],
)
def test_load_rejects_incompatible_or_corrupt_plan(bundle, monkeypatch, sm, libraries, version, corrupt_plan, message):
    """The plan is real, and only the GPU's properties are mocked. Every case fails before the first CUDA call."""
    build(bundle, precision="fp16", target="rtx2080ti")
    monkeypatch.setattr(tensorrt, "describe_gpu", lambda _: Gpu("test GPU", sm, 0))
    monkeypatch.setattr(tensorrt, "check_supported", lambda _: None)
    monkeypatch.setattr(tensorrt, "list_installed_libraries", lambda: libraries)
    if version:
        monkeypatch.setattr(tensorrt.load_library("tensorrt_rtx"), "version", version)
    if corrupt_plan:
        (bundle / PLAN_FILE).write_bytes(corrupt_plan((bundle / PLAN_FILE).read_bytes()))
    with pytest.raises(trtship.TrtshipError, match=message):
        trtship.load(bundle, backend="tensorrt", precision="fp16")


@pytest.mark.cuda
@pytest.mark.parametrize(("precision", "min_agreement"), [("fp32", 0.99), ("fp16", 0.95), ("int8", 0.8)])
@pytest.mark.parametrize("task", ["classifier", "detector"])
def test_engine_predictions_agree_with_cpu(request, tmp_path, task, precision, min_agreement):
    if not can_build_locally():
        pytest.skip("needs TensorRT")
    bundle = shutil.copytree(request.getfixturevalue(f"{task}_bundle"), tmp_path / "bundle")
    build(bundle, precision=precision)
    assert find_local_gpu().sm in {engine.sm for engine in Bundle.open(bundle).manifest.engines}
    paths = sorted(write_images(tmp_path / "images", 17, first_seed=100).iterdir())
    with (
        trtship.load(bundle, precision="fp32", device="cpu") as cpu_model,
        trtship.load(bundle, precision=precision, backend="tensorrt") as gpu_model,
    ):
        expected, actual = (list(predict_all(model, paths, COMPARISON_OPTIONS, "")) for model in (cpu_model, gpu_model))
    assert compute_agreement(expected, actual) > min_agreement

import logging
import sys

import pytest
from msgspec.structs import replace

import trtship
from trtship.bundle import Bundle, Precision, update_bundle
from trtship.errors import BundleError, OptionError, UnavailableError
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.selection import list_candidates


@pytest.mark.parametrize(
    ("backend", "device", "expected"),
    [
        ("auto", "auto", ["tensorrt cuda:0", "onnxruntime cuda:0", "openvino cpu", "onnxruntime cpu"]),
        ("auto", "cpu", ["openvino cpu", "onnxruntime cpu"]),
        ("auto", [2, 1], ["tensorrt cuda:2,cuda:1", "onnxruntime cuda:2,cuda:1"]),
        ("onnxruntime", "auto", ["onnxruntime cuda:0", "onnxruntime cpu"]),
        ("tensorrt", "cpu", []),
    ],
)
def test_list_candidates_filters_backends_in_preference_order(classifier_bundle, backend, device, expected):
    candidates = list_candidates(Bundle.open(classifier_bundle), "fp32", Backend(backend), device)
    assert [f"{config.backend} {config.device}" for config in candidates] == expected


def test_auto_reports_selected_and_skipped_configs(bundle, caplog):
    with caplog.at_level(logging.INFO, "trtship"), trtship.load(bundle) as model:
        assert str(model.choice) in caplog.text
        assert model.choice.passed_over[0].startswith("tensorrt int8 on cuda:0")


def test_auto_falls_back_to_next_installed_backend(bundle, monkeypatch):
    assert str(trtship.load(bundle, device="cpu").choice) == "openvino int8 on cpu"
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert str(trtship.load(bundle, device="cpu").choice) == "onnxruntime int8 on cpu"
    with pytest.raises(UnavailableError, match=r"pip install '.\[openvino\]'"):
        trtship.load(bundle, backend="openvino")


def test_auto_skips_int8_unless_it_is_the_default_precision(bundle):
    with update_bundle(bundle) as writer:
        writer.manifest = replace(writer.manifest, default_precision=Precision.FP16, checks=())
    assert trtship.load(bundle, device="cpu").choice.precision == "fp32"


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"backend": "tensorrt"}, UnavailableError, "no NVIDIA driver|has no fp16 engine"),
        ({"backend": "openvino", "precision": "fp16"}, UnavailableError, "another precision"),
        ({"backend": "onnxruntime", "device": "cuda", "precision": "int8"}, UnavailableError, "CUDA provider"),
        ({"backend": "openvino", "device": "cuda"}, OptionError, "backend=openvino does not support device=cuda"),
        ({"backend": "trt"}, OptionError, "auto, tensorrt, onnxruntime, openvino"),
        ({"device": "gpu0"}, OptionError, "cuda:N"),
    ],
)
def test_explicit_arguments_have_no_fallback(bundle, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        trtship.load(bundle, **arguments)


def test_error_of_only_candidate_keeps_its_remedy(classifier_bundle):
    with pytest.raises(UnavailableError) as raised:
        trtship.load(classifier_bundle, backend="openvino", precision="fp16")
    assert raised.value.remedy.startswith("Use fp32 or int8")


def test_auto_raises_on_corrupt_model_file(bundle):
    (bundle / "model.int8.openvino.onnx").write_bytes(b"")
    with pytest.raises(BundleError, match=r"is empty.*trtship calibrate"):
        trtship.load(bundle, device="cpu")

import sys
from unittest import mock

import numpy as np
import pytest

import trtship
from trtship import doctor
from trtship.errors import UnavailableError
from trtship.runtime.backends import onnxruntime
from trtship.runtime.cuda import driver


@pytest.mark.parametrize(("device", "extra"), [("cpu", "cpu"), ("cuda", "gpu")])
def test_missing_package_error_names_extra_for_device(bundle, monkeypatch, device, extra):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UnavailableError, match=rf"pip install '.\[{extra}\]'"):
        trtship.load(bundle, backend="onnxruntime", device=device)


def test_build_convolution_model_returns_valid_onnx():
    session = onnxruntime.create_cpu_session(onnxruntime.build_convolution_model())
    assert session.run(None, dict.fromkeys("xw", np.ones((1, 1, 3, 3), np.float32)))[0].item() == 9


def test_cuda_provider_without_cudnn_fails_in_load_and_doctor(bundle, monkeypatch):
    failing_session = mock.Mock(**{"run.side_effect": RuntimeError("libcudnn.so.9: cannot open shared object file")})
    monkeypatch.setattr(onnxruntime, "has_cuda_provider", lambda: True)
    monkeypatch.setattr(onnxruntime, "describe_gpu", lambda _: None)
    monkeypatch.setattr(onnxruntime, "create_cuda_session", lambda *_: failing_session)
    with pytest.raises(UnavailableError, match="needs cuDNN: libcudnn") as raised:
        trtship.load(bundle, backend="onnxruntime", device="cuda", precision="fp16")
    assert "[gpu]" in raised.value.remedy
    monkeypatch.setattr(doctor, "has_cuda_provider", lambda: True)
    monkeypatch.setattr(driver, "find_local_gpu", lambda: driver.Gpu("test GPU", 75, 0))
    with pytest.raises(UnavailableError, match="needs cuDNN"):
        doctor._try_library("onnxruntime")

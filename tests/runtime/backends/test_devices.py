import pytest

from trtship.errors import OptionError
from trtship.runtime.backends.devices import DeviceKind, DeviceRequest, parse_device, parse_single_device

SINGLE_DEVICES = [
    ("auto", DeviceKind.AUTO, (0,)),
    ("cpu", DeviceKind.CPU, ()),
    (" CPU ", DeviceKind.CPU, ()),
    ("cuda", DeviceKind.CUDA, (0,)),
    ("cuda:0", DeviceKind.CUDA_INDICES, (0,)),
    ("cuda:12", DeviceKind.CUDA_INDICES, (12,)),
    ("3", DeviceKind.CUDA_INDICES, (3,)),
    (0, DeviceKind.CUDA_INDICES, (0,)),
    (1, DeviceKind.CUDA_INDICES, (1,)),
]
MULTIPLE_DEVICES = [
    ("cuda:all", DeviceKind.CUDA_ALL, ()),
    ("0,1", DeviceKind.CUDA_INDICES, (0, 1)),
    ("CUDA:2, cuda:0", DeviceKind.CUDA_INDICES, (2, 0)),
    ("cuda,cuda:1", DeviceKind.CUDA_INDICES, (0, 1)),
    ([0, "cuda:3"], DeviceKind.CUDA_INDICES, (0, 3)),
    ((1, 0), DeviceKind.CUDA_INDICES, (1, 0)),
]
INVALID_NAMES = ["", "gpu0", "cuda:", "cuda:N", "cuda:-1", "cuda:99999", -1, 1.5, None]
INVALID_LISTS = [[], "0,", "cuda:0,cuda:0", "cuda,0", "cpu,cuda:0", "auto,1", "cuda:all,0"]


@pytest.mark.parametrize(("device", "kind", "gpus"), SINGLE_DEVICES + MULTIPLE_DEVICES)
def test_parse_device_returns_kind_and_gpus(device, kind, gpus):
    assert parse_device(device) == DeviceRequest(kind, gpus)


@pytest.mark.parametrize("parse", [parse_device, parse_single_device])
@pytest.mark.parametrize("device", INVALID_NAMES + INVALID_LISTS)
def test_parsers_reject_invalid_device(parse, device):
    with pytest.raises(OptionError, match="Invalid device") as raised:
        parse(device)
    assert "cuda:N" in raised.value.remedy


@pytest.mark.parametrize(("device", "kind", "gpus"), SINGLE_DEVICES)
def test_parse_single_device_accepts_one_device(device, kind, gpus):
    assert parse_single_device(device) == DeviceRequest(kind, gpus)


@pytest.mark.parametrize("device", [device for device, _, _ in MULTIPLE_DEVICES])
def test_parse_single_device_rejects_multiple_devices(device):
    with pytest.raises(OptionError, match="must be one device"):
        parse_single_device(device)

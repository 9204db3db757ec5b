"""Parsing the `device` option, for every command that takes one."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from trtship.errors import OptionError

Devices = str | int | Sequence[str | int]

_GPU_PATTERN = re.compile(r"cuda|(?:cuda:)?(\d{1,4})")


class DeviceKind(StrEnum):
    AUTO = "auto"  # GPU 0 if it is usable, and otherwise the CPU
    CPU = "cpu"
    CUDA = "cuda"  # a GPU with no index: GPU 0, or any that a cluster assigns
    CUDA_ALL = "cuda:all"
    CUDA_INDICES = "cuda:N"


@dataclass(frozen=True)
class DeviceRequest:
    kind: DeviceKind
    gpus: tuple[int, ...]  # empty for CPU, and for CUDA_ALL, whose GPUs depend on the machine that runs the model


def parse_device(device: Devices) -> DeviceRequest:
    """Parse "auto", "cpu", "cuda", "cuda:all", "cuda:N" or N, or a list or comma-separated string of GPUs.

    Raises OptionError for any other value, and for a list that repeats a GPU.
    """
    text = str(device) if isinstance(device, str) or not isinstance(device, Sequence) else ",".join(map(str, device))
    name = text.lower().replace(" ", "")
    if name in (DeviceKind.CPU, DeviceKind.CUDA_ALL):
        return DeviceRequest(DeviceKind(name), ())
    if name in (DeviceKind.AUTO, DeviceKind.CUDA):
        return DeviceRequest(DeviceKind(name), (0,))
    parts = name.split(",")
    gpus = tuple(int(match[1] or 0) for part in parts if (match := _GPU_PATTERN.fullmatch(part)))
    if len(set(gpus)) < len(parts):
        raise OptionError(
            f"Invalid device {text!r}.",
            remedy="Use auto, cpu, cuda, cuda:N, cuda:all, or distinct GPUs such as cuda:0,cuda:1.",
        )
    return DeviceRequest(DeviceKind.CUDA_INDICES, gpus)


def parse_single_device(device: str | int) -> DeviceRequest:
    """`parse_device` for a command that runs on one device. Raises OptionError if `device` names several."""
    request = parse_device(device)
    if request.kind == DeviceKind.CUDA_ALL or len(request.gpus) > 1:
        raise OptionError(f"device must be one device, got {device!r}.", remedy="Use auto, cpu, cuda or cuda:N.")
    return request

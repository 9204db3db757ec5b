"""Resolving the target GPU of a build, and the TensorRT library that builds for it."""

import os
import re
from dataclasses import dataclass

from trtship.errors import BuildError, OptionError, UnavailableError
from trtship.extras import format_install_command
from trtship.runtime.backends.tensorrt_library import RTX, list_installed_libraries, load_library
from trtship.runtime.cuda.driver import Gpu, check_supported, find_local_gpu

DEFAULT_MAX_BATCH = 32
_MAX_BATCH_LIMIT = 256
_GPU_COMPUTE_CAPABILITIES = {
    r"rtx20\d0\w*|titanrtx|t4": 75,
    r"a100": 80,
    r"rtx30\d0\w*|a10": 86,
    r"rtx40\d0\w*|l4": 89,
    r"rtx50\d0\w*": 120,
}


@dataclass(frozen=True)
class BuildConfig:
    """The validated options of a build. `library` is a module name, and `sm` a compute capability such as 75."""

    library: str
    sm: int
    max_batch: int
    float32_io: bool  # whether engines have the documented graphs' inputs and outputs
    local: bool  # whether the target is this machine's GPU, which can then verify and time the engines


def parse_target(target: str) -> int:
    """The compute capability of `target`, such as 75 for "rtx2080ti" or "sm75". Raises OptionError if unknown."""
    name = re.sub(r"[\s_.-]|nvidia|geforce", "", target.lower())
    if match := re.fullmatch(r"(?:sm)?(\d{2,3})", name):
        return int(match[1])
    for pattern, sm in _GPU_COMPUTE_CAPABILITIES.items():
        if re.fullmatch(pattern, name):
            return sm
    raise OptionError(
        f"Unknown target {target!r}.", remedy="Pass a GPU name such as rtx2080ti, or a compute capability such as sm75."
    )


def can_build_locally() -> bool:
    """Whether this machine has a supported GPU and a TensorRT library."""
    gpu = find_local_gpu()
    return gpu is not None and not _get_unsupported_reason(gpu) and bool(list_installed_libraries())


def resolve_build_config(target: str | None, max_batch: int, *, float32_io: bool = False) -> BuildConfig:
    """The configuration for `target`, or for GPU 0 if it is None. It validates, so call it before any slow work."""
    if not 1 <= max_batch <= _MAX_BATCH_LIMIT:
        raise OptionError(f"--max-batch must be from 1 to {_MAX_BATCH_LIMIT}, got {max_batch}.")
    # Triton's containers set this variable, and its ensembles pass the documented tensors.
    float32_io = float32_io or "TRITON_SERVER_VERSION" in os.environ
    gpu, installed_libraries = find_local_gpu(), list_installed_libraries()
    if target is None and gpu is None:
        raise BuildError("This machine has no GPU to build for.", remedy="Pass a target, such as --target rtx2080ti.")
    unsupported_reason = gpu and _get_unsupported_reason(gpu)
    if target is None and unsupported_reason:
        raise BuildError(
            unsupported_reason, remedy="To build for another machine, pass a target such as --target rtx2080ti."
        )
    sm = gpu.sm if target is None and gpu else parse_target(target or "")
    if gpu and gpu.sm == sm and not unsupported_reason:
        if not installed_libraries:
            raise BuildError("TensorRT is not installed.", remedy=f"Run: {format_install_command('tensorrt')}")
        return BuildConfig(installed_libraries[0], sm, max_batch, float32_io, local=True)
    if RTX not in installed_libraries:
        raise BuildError(
            f"Building for sm{sm} without such a GPU requires TensorRT-RTX.",
            remedy=f"Run: {format_install_command('rtx')}",
        )
    supported_targets = [
        name.lower() for name in load_library(RTX).api.ComputeCapability.__members__ if name.startswith("SM")
    ]
    if f"sm{sm}" not in supported_targets:
        raise BuildError(
            f"TensorRT-RTX builds for {', '.join(supported_targets)}, got sm{sm}.",
            remedy="Run `trtship build` on the target GPU.",
        )
    return BuildConfig(RTX, sm, max_batch, float32_io, local=False)


def _get_unsupported_reason(gpu: Gpu) -> str | None:
    try:
        check_supported(gpu)
    except UnavailableError as error:
        return str(error)
    return None

"""Optional dependencies, and the pip extras that install them."""

import importlib
import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType
from urllib.parse import unquote

from trtship.errors import UnavailableError

_EXPORT_PACKAGES = (
    "charset_normalizer jinja2 markupsafe matplotlib onnx onnx_ir onnxscript safetensors scipy skimage threadpoolctl "
    "timm torch torchvision yaml"
)
_SERVE_PACKAGES = "fastapi fastapi_swagger prometheus_client pydantic python_multipart starlette uvicorn uvloop"
_EXTRA_BY_PACKAGE = {
    "cuda": "rtx",
    "onnxruntime": "cpu",
    "openvino": "openvino",
    "optuna": "train",
    "tensorboard": "train",
    "pi_heif": "heic",
    "pyarrow": "ray",
    "ray": "ray",
    "tensorrt": "tensorrt",
    "tensorrt_rtx": "rtx",
    **dict.fromkeys(_EXPORT_PACKAGES.split(), "export"),
    **dict.fromkeys(_SERVE_PACKAGES.split(), "serve"),
}


def get_extra_name(package: str) -> str:
    """Return the extra that installs the import package `package`.

    For `onnxruntime` this is `gpu` if onnxruntime-gpu is installed, because `cpu` would overwrite its files.
    """
    if package == "onnxruntime" and "onnxruntime-gpu" in get_installed_versions():
        return "gpu"
    return _EXTRA_BY_PACKAGE[package]


def format_install_command(extra: str, *pip_options: str) -> str:
    """Return the pip command that installs `extra` from this installation's origin (PEP 610 `direct_url.json`).

    trtship is not on PyPI, so the requirement is a checkout, a VCS URL or an archive, and never the bare name.
    """
    records = (distribution.read_text("direct_url.json") for distribution in metadata.distributions(name="trtship"))
    origin = json.loads(next(records, None) or "{}")
    requirement, directory_hint = f".[{extra}]", " (in the trtship checkout)"
    if vcs_info := origin.get("vcs_info"):
        url = origin["url"].replace("file:///", "file://localhost/")  # pip 23 rejects a VCS URL without a host
        requirement, directory_hint = f"trtship[{extra}] @ {vcs_info['vcs']}+{url}@{vcs_info['commit_id']}", ""
    elif "archive_info" in origin:
        archive_name = unquote(origin["url"].rpartition("/")[2])
        requirement, directory_hint = f"{archive_name}[{extra}]", " (in that file's directory)"
    return shlex.join(["pip", "install", *pip_options, requirement]) + directory_hint


@contextmanager
def translate_import_errors() -> Iterator[None]:
    """Convert an optional package's ModuleNotFoundError to an UnavailableError whose remedy is the pip command."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRA_BY_PACKAGE:
            raise
        command = format_install_command(get_extra_name(package))
        raise UnavailableError(f"The package {package} is not installed.", remedy=f"Run: {command}") from None


def import_optional(module_name: str) -> ModuleType:
    """Import a module of an optional package. Raises UnavailableError if the package is not installed."""
    with translate_import_errors():
        return importlib.import_module(module_name)


def get_installed_versions() -> dict[str, str]:
    """Return the version of each installed distribution that affects speed or accuracy, without importing it."""
    names = (
        "numpy pillow opencv-python-headless onnxruntime onnxruntime-gpu openvino tensorrt-cu12 "
        "tensorrt-cu13 tensorrt-rtx-cu12 tensorrt-rtx-cu13 cuda-bindings nvidia-cuda-nvrtc "
        "torch torchvision timm onnx onnx-ir onnxscript"
    )
    return {name: distribution.version for name in names.split() for distribution in metadata.distributions(name=name)}

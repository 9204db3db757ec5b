"""Reading untrusted checkpoints with `weights_only=True`, so that a file cannot execute arbitrary code."""

import argparse
import logging
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from trtship.errors import ExportError, format_truncated_list, summarize_exception
from trtship.export.sources.key_prefixes import remove_key_prefix
from trtship.export.sources.yolo_modules import import_ultralytics_class
from trtship.models.yolov5 import PICKLE_NAMES

log = logging.getLogger(__name__)

# The keys under which training scripts save weights. EMA weights take precedence, because those scripts evaluate them.
_EMA_KEYS = ("ema", "model_ema", "state_dict_ema", "ema_state_dict", "ema_model")
_NON_EMA_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "net", "weights")
# The dict subclasses in which training scripts save their hyperparameters.
_MAPPING_CLASS_PATTERN = re.compile(r"\.(AttributeDict|AttrDict|EasyDict|ConfigDict|CfgNode|defaultdict)$")
# The key prefixes that DataParallel and torch.compile add.
_WRAPPER_PREFIX_PATTERN = re.compile(r"^(?:module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")


class UnsafeCheckpointError(ExportError):
    """A checkpoint references a global outside the allowlist."""


def _get_safe_globals() -> list[Any]:
    """Return the allowlist for unpickling: layer classes, and the paths, arrays and arguments that scripts save."""
    layer_classes = [item for item in vars(nn).values() if isinstance(item, type) and issubclass(item, nn.Module)]
    path_classes = [
        (pure_path_class, f"{module}.{prefix}{platform}Path")
        for pure_path_class, platform in ((PurePosixPath, "Posix"), (PureWindowsPath, "Windows"))
        for module in ("pathlib", "pathlib._local")
        for prefix in ("", "Pure")
    ]
    array_constructors = [
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0])
        for core in ("core", "_core")
        if callable(function)
    ]
    dtype_classes = [type(np.dtype(code)) for code in "?bBhiledf"]
    # The yolov5 package on PyPI has the repository's modules under a "yolov5." prefix.
    yolov5_package_classes = [(block, f"yolov5.{name}") for block, name in PICKLE_NAMES]
    return [
        *PICKLE_NAMES,
        *yolov5_package_classes,
        (_get_fused_forward, "builtins.getattr"),
        *layer_classes,
        *path_classes,
        *array_constructors,
        *dtype_classes,
        np.ndarray,
        np.dtype,
        argparse.Namespace,
    ]


def is_safetensors(path: Path) -> bool:
    """Whether `path` starts with a 64-bit header length and a JSON object, regardless of its suffix."""
    with path.open("rb") as file:
        return file.read(10)[4:] == b'\0\0\0\0{"'


def _get_fused_forward(layer: object, name: str) -> object:
    """A restricted `getattr` for unpickling. A fused YOLO layer pickles its bound `forward_fuse` as a getattr call."""
    if name != "forward_fuse" or not isinstance(layer, nn.Module):
        raise pickle.UnpicklingError("GLOBAL getattr")
    return getattr(layer, name, layer.forward)


def _create_stub_classes(unknown_names: list[str], path: Path, stub_all: bool) -> list[Any]:
    """Return `safe_globals` entries for the classes in `unknown_names`.

    With `stub_all`, each becomes an empty module that only stores state. Otherwise only an Ultralytics checkpoint gets
    entries: subclasses of the installed package's layers, and empty modules for its losses and transforms.
    """
    is_ultralytics = any(name.startswith("ultralytics.") for name in unknown_names)
    prefixes = ("ultralytics.", "torchvision.") if is_ultralytics else ()
    return [
        (_create_state_stub(name) if stub_all else _create_stub_class(name, import_ultralytics_class(name, path)), name)
        for name in unknown_names
        if stub_all or name.startswith(prefixes)
    ]


def _create_state_stub(name: str) -> type:
    """Return a stub for the class `name`. The unpickler sets items only on a built-in mapping, never on a subclass."""
    if _MAPPING_CLASS_PATTERN.search(name):
        return type(name.rpartition(".")[2], (), {"__new__": lambda *_: OrderedDict()})
    return _create_stub_class(name, None)


def _create_stub_class(name: str, layer_class: type[nn.Module] | None) -> type:
    """Return a subclass of `layer_class`, or else of `nn.Module`, whose state a pickle can restore.

    The constructor of `layer_class` is blocked, because some Ultralytics constructors call `eval` on their arguments.
    """

    def initialize_stub(self: nn.Module, *_: object) -> None:
        if layer_class:
            raise pickle.UnpicklingError(f"GLOBAL {name}")
        nn.Module.__init__(self)

    return type(name.rpartition(".")[2], (layer_class or nn.Module,), {"__init__": initialize_stub})


def read_checkpoint(path: Path, *, stub_unknown_classes: bool = False) -> Any:
    """Load a safetensors or PyTorch checkpoint onto the CPU.

    Args:
        path: The checkpoint file.
        stub_unknown_classes: Replace classes outside the allowlist with empty modules. The result then provides
            weights, but cannot be run.

    Raises:
        ExportError: The file is missing or corrupt, or references a global outside the allowlist.
    """
    if not path.is_file():
        raise ExportError(f"Checkpoint not found: {path}.", remedy="Check the path.")
    unknown_names: list[str] = []
    try:
        if is_safetensors(path):
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"), safe_globals(_get_safe_globals()):
            unknown_names = sorted(get_unsafe_globals_in_checkpoint(path)) if zipfile.is_zipfile(path) else []
            with safe_globals(_create_stub_classes(unknown_names, path, stub_unknown_classes)):
                return torch.load(path, map_location="cpu", weights_only=True)
    except ExportError:
        raise
    except Exception as error:  # a corrupt archive or pickle raises many exception types
        if isinstance(error, pickle.UnpicklingError) and (
            rejected_names := re.findall(r"GLOBAL ([\w.]+)", str(error)) or unknown_names
        ):
            trust_remedy = (
                "" if stub_unknown_classes else " If you trust the file's author, convert it with --trust-code."
            )
            raise UnsafeCheckpointError(
                f"{path} references {rejected_names[0]}, which is rejected because loading it could execute code.",
                remedy="Pass timm/NAME, torchvision/NAME or file.py:factory as MODEL, and pass this file, or if "
                f"necessary its state_dict(), with --weights.{trust_remedy}",
            ) from None
        # Omit PyTorch's message for an invalid pickle, which recommends the unsafe weights_only=False.
        cause = "" if "weights_only" in str(error) else f" ({summarize_exception(error)[:100]})"
        raise ExportError(
            f"{path} is not a PyTorch checkpoint, or it is corrupt{cause}.", remedy="Copy or download it again."
        ) from error


def read_trusted_checkpoint(path: Path) -> Any:
    """Load a checkpoint as `read_checkpoint` does, or else with unrestricted unpickling, which can execute code."""
    with suppress(UnsafeCheckpointError):
        return read_checkpoint(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:  # the pickle can call any function
        raise ExportError(
            f"{path} cannot be unpickled: {summarize_exception(error)}.",
            remedy="Add the directory of the modules that define its classes to PYTHONPATH, or pass file.py:factory "
            "as MODEL and this file with --weights.",
        ) from error


def find_weights(checkpoint: Any, path: Path) -> nn.Module | Mapping[str, Tensor]:
    """Return the module or the state dict in `checkpoint`, preferring EMA weights. `path` is used in messages."""
    for key, weights in _iterate_weight_candidates(checkpoint):
        if isinstance(weights, nn.Module) or _is_state_dict(weights):
            if key:
                log.info("Using the %s weights of %s (key %r)", "EMA" if key in _EMA_KEYS else "raw", path, key)
            return weights  # type: ignore[no-any-return]
    contents = f"the keys {list(checkpoint)[:8]}" if isinstance(checkpoint, Mapping) else type(checkpoint).__name__
    raise ExportError(
        f"{path} contains no module or state dict, only {contents}.",
        remedy="Save the weights with torch.save(model.state_dict(), path).",
    )


def _iterate_weight_candidates(checkpoint: Any) -> Iterator[tuple[str | None, Any]]:
    if isinstance(checkpoint, Mapping):
        yield from ((key, checkpoint.get(key)) for key in (*_EMA_KEYS, *_NON_EMA_KEYS))
    yield None, checkpoint


def _is_state_dict(item: Any) -> bool:
    return (
        isinstance(item, Mapping)
        and len(item) > 0
        and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in item.items())
    )


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """Read the weights of any supported checkpoint as a state dict without wrapper prefixes."""
    return to_state_dict(find_weights(read_checkpoint(path, stub_unknown_classes=True), path), path)


def to_state_dict(weights: nn.Module | Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Return `weights` with the keys of the unwrapped model. `path` is used in messages."""
    state = dict(weights.state_dict() if isinstance(weights, nn.Module) else weights)
    state.pop("n_averaged", None)  # the update counter of torch.optim.swa_utils.AveragedModel
    unprefixed_state = {_WRAPPER_PREFIX_PATTERN.sub("", key): value for key, value in state.items()}
    if len(unprefixed_state) < len(state):  # two models, such as the raw and the averaged one
        return state
    if unprefixed_state.keys() != state.keys():
        log.info("Removed the module. or _orig_mod. prefixes from the keys of %s", path)
    return unprefixed_state


def load_state_strict(module: nn.Module, state: Mapping[str, Tensor], path: Path | str) -> None:
    """Load `state` into `module`. Its keys may have a common prefix. Only `num_batches_tracked` may be missing.

    Raises:
        ExportError: A key is missing, unexpected or of the wrong shape. A partly loaded model would run without an
            error, and give wrong results.
    """
    expected = module.state_dict()
    state = remove_key_prefix(state, expected.keys(), path)
    keys_by_problem = {
        "missing keys": [key for key in expected if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected keys": [key for key in state if key not in expected],
        "shape mismatch for": [key for key in state if key in expected and state[key].shape != expected[key].shape],
    }
    if problems := [f"{problem} {format_truncated_list(keys)}" for problem, keys in keys_by_problem.items() if keys]:
        raise ExportError(
            f"{path} does not match the model: {'; '.join(problems)}.",
            remedy="Specify the architecture that the checkpoint was trained with. If it has custom layers, build it "
            "in a function, and pass file.py:factory as MODEL.",
        )
    module.load_state_dict(state, strict=False)


def find_classifier_key(module: nn.Module) -> str:
    """Return the state dict key of the last convolution or linear weight, which belongs to the classifier."""
    return [key for key, value in module.state_dict().items() if value.ndim >= 2 and key.endswith("weight")][-1]

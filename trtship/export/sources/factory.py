"""`file.py:factory` as a model source: a function in the user's file that returns an `nn.Module`."""

import re
import runpy
import sys
from pathlib import Path

from torch import nn

from trtship.errors import ExportError, summarize_exception
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.sources.python_module import prepare_module
from trtship.export.sources.yolo_modules import unwrap_ultralytics_model

_FACTORY_PATTERN = re.compile(r".+\.py:\w+")


def is_factory_name(name: str) -> bool:
    return _FACTORY_PATTERN.fullmatch(name) is not None


def can_load(request: ModelLoadRequest) -> bool:
    return is_factory_name(request.name)


def load_model(request: ModelLoadRequest) -> LoadedModel:
    script_path, _, function_name = request.name.rpartition(":")
    module = _call_factory(Path(script_path), function_name)
    return prepare_module(unwrap_ultralytics_model(module), request.weights_path)


def _call_factory(script_path: Path, function_name: str) -> nn.Module:
    if not script_path.is_file():
        raise ExportError(f"Factory file not found: {script_path}.", remedy="Check the path.")
    script_directory = str(script_path.resolve().parent)
    sys.path.insert(0, script_directory)  # lets the file import its sibling modules, as a script can
    try:
        namespace = runpy.run_path(str(script_path), run_name=script_path.stem)
        module = namespace[function_name]() if function_name in namespace else None
    except Exception as error:
        raise ExportError(
            f"{script_path}:{function_name} raised {type(error).__name__}: {summarize_exception(error)}.",
            remedy=f"Fix {script_path}.",
        ) from error
    finally:
        sys.path.remove(script_directory)
    if not isinstance(module, nn.Module):
        raise ExportError(
            f"{script_path} defines no {function_name}() that returns an nn.Module.",
            remedy="Check the function name after the colon.",
        )
    return module

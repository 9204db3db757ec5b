"""Loads a `.pt2` file without executing its code, and converts it to ONNX."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch.export.passes import move_to_device_pass

from trtship.bundle import Precision
from trtship.errors import ExportError, ParityError, summarize_exception
from trtship.export.sources.exported_program.archive import sanitize_archive
from trtship.export.sources.exported_program.graph_json import UntrustedContentError
from trtship.export.sources.interface import ModelLoadRequest
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.sources.onnx_file import load_onnx_graph
from trtship.export.tracing import export_to_onnx, run_eager, suppress_diagnostics
from trtship.graphs.editing import serialize_model
from trtship.graphs.runner import GraphRunner
from trtship.runtime.parity import TOLERANCE, compute_relative_error

# The index of the `training` argument of each operator that behaves differently in training mode.
_TRAINING_ARGUMENT_INDICES = {"aten.batch_norm.default": 5, "aten.dropout.default": 2, "aten.dropout_.default": 2}


def can_load(request: ModelLoadRequest) -> bool:
    return request.suffix == ".pt2"


def load_model(request: ModelLoadRequest) -> LoadedModel:
    path = request.validate_model_file()
    return load_onnx_graph(path, _convert_program(path, request.trust_code), {}, request)


def _convert_program(path: Path, trust_code: bool) -> ir.Model:
    """Convert the program to ONNX, and check parity on an input with the shape of its saved example."""
    try:
        with suppress_diagnostics():
            program = move_to_device_pass(torch.export.load(path if trust_code else sanitize_archive(path)), "cpu")
            (example,), _ = program.example_inputs
    except UntrustedContentError as exception:
        raise ExportError(
            f"{path} contains {exception}, and loading that could execute code; expected only tensors and standard "
            "operators.",
            remedy="Pass --trust-code if you trust the file's author, or ask for the model as an ONNX file.",
        ) from None
    except Exception as exception:  # a corrupt archive raises many exception types
        raise ExportError(
            f"{path} cannot be read as an ExportedProgram with one input: {summarize_exception(exception)}.",
            remedy="Save it again with torch.export.save, using the installed version of PyTorch.",
        ) from exception
    for node in program.graph.nodes:
        if (index := _TRAINING_ARGUMENT_INDICES.get(str(node.target))) and node.args[index]:
            raise ExportError(
                f"{path} was exported in training mode.", remedy="Call model.eval(), and export it again."
            )
    model = export_to_onnx(program)
    batch = _create_parity_batch(example)
    output_pairs = zip(run_eager(program.module(), batch), GraphRunner(serialize_model(model))(batch), strict=True)
    error = max(compute_relative_error(expected, actual) for expected, actual in output_pairs)
    if error > (tolerance := TOLERANCE[Precision.FP16 if example.dtype == torch.float16 else Precision.FP32]):
        raise ParityError(
            f"The ONNX stage failed: the graph differs from {path} by {error:.2%}; the tolerance is {tolerance:.1%}.",
            remedy="Remove any random operations from the model.",
        )
    return model


def _create_parity_batch(example: torch.Tensor) -> NDArray[Any]:
    """Return seeded noise with the shape and the element type of `example`."""
    noise = torch.from_numpy(np.random.default_rng(0).random(tuple(example.shape)))
    return (noise if example.is_floating_point() else 255 * noise).to(example.dtype).numpy()

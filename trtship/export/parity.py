"""The parity check between an exported graph and its source model."""

import logging
from collections.abc import Callable

import numpy as np
from torch import nn

from trtship.bundle import ModelSpec, Precision
from trtship.errors import ParityError, summarize_exception
from trtship.export.module_comparison import find_module_mismatches
from trtship.export.module_outputs import run_module
from trtship.export.samples import load_sample_inputs
from trtship.export.sources.onnx_module import OnnxModule
from trtship.graphs.compare import LayerMismatch, format_layer_mismatches
from trtship.graphs.runner import GraphRunner
from trtship.runtime.parity import TOLERANCE, compute_output_error
from trtship.types import Float32Array

log = logging.getLogger(__name__)

_BATCH_SIZES = (1, 3)  # both differ from the batch size of 2 that tracing uses
_STAGE_NAMES = {Precision.FP32: "ONNX", Precision.FP16: "FP16"}
_REMEDIES = {
    Precision.FP32: "Make forward() deterministic, stateless and independent of the batch size.",
    Precision.FP16: "Look for a layer that loses precision in FP16, such as a subtraction of large, close values.",
}
_ONNX_FILE_REMEDIES = _REMEDIES | {Precision.FP32: "Export the file again with a dynamic batch axis."}


def check_parity(
    module: nn.Module,
    content: bytes,
    precision: Precision,
    spec: ModelSpec,
    find_mismatches: Callable[[Float32Array], list[LayerMismatch]] | None = None,
    log_level: int = logging.INFO,
) -> None:
    """Raise ParityError unless the graph in `content` matches `module` within the tolerance of `precision`.

    `find_mismatches` takes the failing batch and returns the layers to name in the error. By default, the submodules
    of `module` are compared with the graph's tensors. A success is logged at `log_level`.
    """
    runner, samples = GraphRunner(content), iter(load_sample_inputs(spec.preprocessing))
    tolerance, prefix = TOLERANCE[precision], f"The {_STAGE_NAMES[precision]} stage failed: the {precision} graph"
    source_name, remedy = "PyTorch", _REMEDIES[precision]
    if isinstance(module, OnnxModule):
        source_name, remedy = module.path.name, _ONNX_FILE_REMEDIES[precision]
    max_error = 0.0
    for batch_size in _BATCH_SIZES:
        batch = np.concatenate([next(samples) for _ in range(batch_size)])
        expected = run_module(module, batch, spec)
        try:
            error = compute_output_error(expected, runner(batch), spec)
        except Exception as exception:  # ONNX Runtime's exceptions have no common base class
            raise ParityError(
                f"{prefix} fails at batch size {batch_size}: {summarize_exception(exception)}.", remedy=remedy
            ) from exception
        if error > tolerance:
            mismatches = (
                find_mismatches(batch) if find_mismatches else find_module_mismatches(module, content, batch, tolerance)
            )
            raise ParityError(
                f"{prefix} differs from {source_name} by {error:.2%} at batch size {batch_size}; the tolerance is "
                f"{tolerance:.1%}.{format_layer_mismatches(mismatches)}",
                remedy=remedy,
            )
        max_error = max(max_error, error)
    log.log(
        log_level,
        "%s matches %s at batch sizes %d and %d (relative error %.1e)",
        precision,
        source_name,
        *_BATCH_SIZES,
        max_error,
    )

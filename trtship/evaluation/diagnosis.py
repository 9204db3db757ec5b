"""`diagnose`: finds the conversion stage, and the first layers, at which a bundle's outputs diverge."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtship.batch.directories import expand_directories
from trtship.bundle import Bundle, Precision, QuantizationTarget, Verdict, get_model_filename
from trtship.errors import UnavailableError
from trtship.evaluation.comparison import UnlabelledReference
from trtship.evaluation.data_loader import CalibrationDataLoader, cache_inputs
from trtship.evaluation.tasks import resolve_confidence_threshold
from trtship.export.module_comparison import find_module_mismatches
from trtship.export.module_outputs import run_module
from trtship.export.samples import get_sample_image_paths
from trtship.export.source_model import load_source_model
from trtship.export.sources.registry import ModelSource
from trtship.graphs.compare import GraphExecutor, LayerMismatch, find_layer_mismatches, get_finite_or_none
from trtship.graphs.runner import GraphRunner
from trtship.graphs.simulation import create_simulated_model
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.openvino import run_graph_once
from trtship.runtime.loading import open_model
from trtship.runtime.model import Model
from trtship.runtime.parity import TOLERANCE, compute_output_error
from trtship.types import Float32Array, StrPath

log = logging.getLogger(__name__)

_MAX_IMAGES = 8
# The backends that can be compared layer by layer. A built TensorRT engine does not expose its intermediate tensors.
_GRAPH_EXECUTORS: dict[QuantizationTarget, GraphExecutor] = {
    QuantizationTarget.ONNXRUNTIME: lambda onnx_bytes, batch: GraphRunner(onnx_bytes)(batch),
    QuantizationTarget.OPENVINO: run_graph_once,
}

_OutputsByImage = list[list[Float32Array]]


@dataclass(frozen=True)
class StageComparison:
    """The outputs of one conversion stage, compared with those of the stage that it was derived from.

    Attributes:
        stage: `"ONNX"`, `"FP16"`, `"INT8"` or `"engine"`.
        subject: The graph's file name, or for the `"engine"` stage the backend, precision and device.
        against: The reference: `"PyTorch"` or a graph's file name.
        error: The largest relative RMS error on any image, or for INT8 one minus the agreement of the predictions.
            None if the outputs contain NaN or infinity.
        limit: The tolerance for `error` at this precision.
        differs: Whether `error` exceeds `limit`, or the graph missed its accuracy budget.
        layers: The first layers at which the error grows. Empty if `differs` is false, and for a TensorRT engine.
    """

    stage: str
    subject: str
    against: str
    error: float | None
    limit: float
    differs: bool
    layers: list[LayerMismatch]


def diagnose(
    bundle: StrPath, images: Sequence[StrPath] = (), *, model: ModelSource | None = None, weights: StrPath | None = None
) -> list[StageComparison]:
    """Find the conversion stage, and the first layers, at which a bundle's outputs diverge.

    The FP32 graph is compared with PyTorch, the FP16 and INT8 graphs with the FP32 graph, and each backend that can
    run on this machine with a simulation of its graph.

    Args:
        bundle: The path of the bundle.
        images: Image files or directories, of which at most 8 evenly spaced images are used. The default is the
            sample images that are installed with trtship.
        model: The source model, in any form that `convert` accepts. The default is the one that the manifest records.
            If that cannot be loaded, the comparison with PyTorch is skipped with a warning.
        weights: The path of the weights for `model`.

    Returns:
        The comparisons in the order of conversion: ONNX, FP16, INT8, and then the backends.

    Raises:
        BundleError: The bundle is missing or corrupt.
        DatasetError: An image cannot be decoded.
        ExportError: `model` was passed and cannot be loaded.
    """
    opened_bundle = Bundle.open(bundle)
    image_paths = expand_directories(map(Path, images)) or get_sample_image_paths()
    stride = math.ceil(len(image_paths) / _MAX_IMAGES)
    with cache_inputs(image_paths[::stride], opened_bundle.manifest.description.preprocessing) as loader:
        comparator = _StageComparator(opened_bundle, loader)
        return [*comparator.compare_with_pytorch(model, weights), *comparator.compare_graphs_and_backends()]


class _StageComparator:
    def __init__(self, bundle: Bundle, loader: CalibrationDataLoader) -> None:
        self._bundle, self._loader, self._spec = bundle, loader, bundle.manifest.description
        self._fp32_filename = get_model_filename(Precision.FP32)
        self._fp32_graph = bundle.read(self._fp32_filename)
        self._fp32_outputs = self._run_model(create_simulated_model(self._fp32_graph, self._spec))

    def compare_with_pytorch(self, model: ModelSource | None, weights: StrPath | None) -> Iterator[StageComparison]:
        """Yield the comparison of the ONNX stage, or nothing if the source model is unavailable."""
        try:
            module = load_source_model(self._bundle, model, weights, verify_parity=False).module
        except UnavailableError as reason:
            log.warning("Skipping the comparison with PyTorch. %s", reason)
            return
        eager_outputs = [run_module(module, self._loader[index], self._spec) for index in range(len(self._loader))]
        error, batch = self._measure_error(eager_outputs, self._fp32_outputs, Precision.FP32)
        tolerance = TOLERANCE[Precision.FP32]
        differs = error > tolerance
        layers = find_module_mismatches(module, self._fp32_graph, batch, tolerance) if differs else []
        yield StageComparison(
            "ONNX", self._fp32_filename, "PyTorch", get_finite_or_none(error), tolerance, differs, layers
        )

    def compare_graphs_and_backends(self) -> list[StageComparison]:
        """Compare each reduced-precision graph with FP32, and each available backend with its simulated graph."""
        graph_stages, backend_stages = [], []
        for precision in self._bundle.manifest.precisions:
            for target in [QuantizationTarget.TENSORRT] if precision == Precision.FP16 else QuantizationTarget:
                graph, outputs = self._bundle.read(get_model_filename(precision, target)), self._fp32_outputs
                if precision != Precision.FP32:
                    outputs = self._run_model(create_simulated_model(graph, self._spec))
                    graph_stages.append(self._compare_graph(target, precision, graph, outputs))
                with suppress(UnavailableError):
                    backend_stages.append(self._compare_backend(target, precision, graph, outputs))
        return graph_stages + backend_stages

    def _compare_graph(
        self, target: QuantizationTarget, precision: Precision, graph: bytes, outputs: _OutputsByImage
    ) -> StageComparison:
        error, batch = self._measure_error(self._fp32_outputs, outputs, precision)
        filename, tolerance = get_model_filename(precision, target), TOLERANCE[precision]
        differs = error > tolerance or any(
            (check.backend, check.precision, check.verdict) == (target, precision, Verdict.MISSED)
            for check in self._bundle.manifest.checks
        )
        layers = find_layer_mismatches(self._fp32_graph, graph, batch) if differs else []
        return StageComparison(
            precision.upper(), filename, self._fp32_filename, get_finite_or_none(error), tolerance, differs, layers
        )

    def _compare_backend(
        self, target: QuantizationTarget, precision: Precision, graph: bytes, simulated_outputs: _OutputsByImage
    ) -> StageComparison:
        """Raises UnavailableError if the backend cannot run `precision` on this machine."""
        device = "cuda" if target == QuantizationTarget.TENSORRT else "cpu"
        model = open_model(self._bundle, precision, Backend(target), device, exact=True)
        error, batch = self._measure_error(simulated_outputs, self._run_model(model), precision)
        filename, tolerance = get_model_filename(precision, target), TOLERANCE[precision]
        differs, executor = error > tolerance, _GRAPH_EXECUTORS.get(target)
        layers = find_layer_mismatches(self._fp32_graph, graph, batch, executor) if differs and executor else []
        return StageComparison(
            "engine", str(model.choice), filename, get_finite_or_none(error), tolerance, differs, layers
        )

    def _run_model(self, model: Model) -> _OutputsByImage:
        """Return copies of the raw outputs for every image, and close `model`."""
        with model:
            return [[output.copy() for output in outputs] for outputs in self._loader.run_model(model, "Comparing")]

    def _measure_error(
        self, expected: _OutputsByImage, actual: _OutputsByImage, precision: Precision
    ) -> tuple[float, Float32Array]:
        """Return the value for `StageComparison.error`, and the input with the largest relative error.

        An accurate INT8 model still has large errors in the logits of absent classes, so INT8 uses the agreement.
        """
        errors = [compute_output_error(*pair, self._spec) for pair in zip(expected, actual, strict=True)]
        error, batch = max(errors), self._loader[int(np.argmax(errors))]
        if precision == Precision.INT8 and np.isfinite(error):
            confidence = resolve_confidence_threshold(self._spec.task, None)
            agreement = UnlabelledReference(self._spec, expected, confidence).compare(actual).agreement
            if agreement is not None:
                error = max(1 - agreement, 0)
        return error, batch

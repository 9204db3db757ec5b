"""Adding INT8 graphs to a bundle, each with as many quantized layers as the accuracy budget allows."""

import heapq
import logging
from collections.abc import Mapping
from functools import partial

from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from trtship.bundle import BundleWriter, Precision, QuantizationTarget, get_model_filename
from trtship.bundle.calibration_record import LayerSensitivity, QuantizedGraphRecord
from trtship.bundle.store import compute_sha256
from trtship.calibration.calibration_set import CalibrationSet
from trtship.calibration.options import Method
from trtship.calibration.quantization.quantizer import Quantizer
from trtship.calibration.quantization.search import (
    ExclusionCandidate,
    LayerGroup,
    compute_layer_sensitivity,
    create_candidates,
    search_candidates,
)
from trtship.evaluation.checks.backends import load_graph_for_check
from trtship.evaluation.checks.budget import AccuracyBudget
from trtship.evaluation.comparison import UnlabelledReference
from trtship.evaluation.data_loader import CalibrationDataLoader, cache_inputs
from trtship.evaluation.datasets.labelled import Dataset
from trtship.evaluation.inference import predict_all
from trtship.evaluation.scoring import SCORING_OPTIONS, compute_accuracy
from trtship.evaluation.tasks import create_estimator
from trtship.export.engine_graphs import add_engine_graphs
from trtship.export.samples import generate_probe_inputs
from trtship.graphs.overflow import find_fp32_nodes
from trtship.progress import track_step
from trtship.runtime.loading import open_model
from trtship.runtime.model import Model

log = logging.getLogger(__name__)

_SEARCH_IMAGE_COUNT = 32
# Estimating the distribution of FP32's margins takes more images than estimating the size of the quantization error.
_REFERENCE_IMAGE_COUNT = 96
_MAX_RECORDED_SENSITIVITIES = 12


def add_int8_graphs(
    writer: BundleWriter,
    calibration_set: CalibrationSet,
    method: Method,
    budget: AccuracyBudget,
    search_dataset: Dataset | None = None,
) -> None:
    """Add each target's INT8 graph and the calibration record to the bundle, and clear its accuracy checks.

    With `search_dataset`, the layer search also measures the accuracy drop on those labelled images. The record lists
    them, so that later accuracy checks exclude them.
    """
    spec, fp32_filename = writer.manifest.description, get_model_filename(Precision.FP32)
    fp32_graph, input_spec = writer.read(fp32_filename), spec.preprocessing
    max_drop, confidence = budget.resolve_defaults(spec.task)
    image_paths, graph_records = [image.path for image in calibration_set.images], {}
    log.info("Calibrating on %d images, with %d more held out", len(image_paths), len(calibration_set.held_out_images))
    # Idle BLAS threads spin-wait, and would compete with the inference threads for cores.
    with cache_inputs(image_paths, input_spec) as loader, threadpool_limits(1, "blas"), track_step("Quantizing"):
        evaluator = _CandidateEvaluator(writer, loader, search_dataset, confidence)
        fp32_nodes = find_fp32_nodes(fp32_graph, generate_probe_inputs(input_spec, image_paths))
        fp32_nodes.update(writer.manifest.fp32_nodes)
        quantizer = Quantizer(fp32_graph, spec, loader, evaluator.rank_inputs(), method, fp32_nodes)
        for target in QuantizationTarget:
            sensitivities = compute_layer_sensitivity(quantizer, target)
            candidates = create_candidates(quantizer, target, sensitivities)
            candidate, int8_graph = search_candidates(
                candidates,
                max_drop,
                partial(_build_candidate, quantizer, target),
                partial(evaluator.estimate_drop, target),
            )
            filename = get_model_filename(Precision.INT8, target)
            writer.add_file(filename, int8_graph, made_from=fp32_filename)
            graph_records[target] = _create_graph_record(filename, candidate, sensitivities, quantizer.display_names)
            log.info(
                "INT8 for %s: %.0f%% of MACs, with %d layer(s) kept in %s for the accuracy budget",
                target,
                100 * candidate.int8_mac_fraction,
                len(candidate.excluded_layers),
                "FP16" if target == QuantizationTarget.TENSORRT else "FP32",
            )
    add_engine_graphs(writer)
    writer.manifest = replace(writer.manifest, checks=())
    search_hashes = tuple(compute_sha256(path.read_bytes()) for path in search_dataset.images) if search_dataset else ()
    writer.add_calibration_record(
        replace(calibration_set.to_record(method), graphs=graph_records, search_image_hashes=search_hashes)
    )


def _build_candidate(quantizer: Quantizer, target: QuantizationTarget, candidate: ExclusionCandidate) -> bytes:
    log.debug("Building a candidate for %s with %.1f%% of MACs in INT8", target, 100 * candidate.int8_mac_fraction)
    return quantizer.build_graph(target, quantizer.quantizable_layers - set(candidate.excluded_layers))


def _create_graph_record(
    filename: str,
    candidate: ExclusionCandidate,
    sensitivities: Mapping[LayerGroup, float],
    display_names: Mapping[str, str],
) -> QuantizedGraphRecord:
    most_sensitive_groups = heapq.nlargest(_MAX_RECORDED_SENSITIVITIES, sensitivities, key=sensitivities.__getitem__)
    return QuantizedGraphRecord(
        filename,
        round(candidate.int8_mac_fraction, 4),
        excluded_layers=tuple(display_names[layer] for layer in candidate.excluded_layers),
        sensitivities=tuple(
            LayerSensitivity(tuple(display_names[layer] for layer in group), round(sensitivities[group], 4))
            for group in most_sensitive_groups
        ),
    )


class _CandidateEvaluator:
    """Compares INT8 graphs with FP32, on the first calibration images and on `dataset` if there is one."""

    def __init__(
        self, writer: BundleWriter, loader: CalibrationDataLoader, dataset: Dataset | None, confidence: float
    ) -> None:
        self._spec, self._dataset = writer.manifest.description, dataset
        self._loader = loader.take_first(_SEARCH_IMAGE_COUNT)
        with open_model(writer, Precision.FP32, device="cpu", exact=True) as model:
            outputs = loader.take_first(_REFERENCE_IMAGE_COUNT).run_model(model, "Running FP32")
            self._reference = UnlabelledReference(self._spec, outputs, confidence)
            self._fp32_accuracy = self._measure_accuracy(model)

    def rank_inputs(self) -> list[int]:
        """Return the indices of the reference images, by decreasing informativeness about quantization error."""
        scores = list(map(create_estimator(self._spec).score_informativeness, self._reference.summaries))
        return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)

    def estimate_drop(self, target: QuantizationTarget, graph: bytes) -> float:
        """Return `graph`'s accuracy drop in points: the larger of the label-free estimate and the measured drop."""
        with load_graph_for_check(target, graph, self._spec).model as model:
            estimate = self._reference.estimate_drop(self._loader.run_model(model, f"Evaluating INT8 for {target}"))
            # Add about one standard error. The upper bound of the 95% interval can depend on a single image.
            return max((estimate.value + estimate.high) / 2, self._fp32_accuracy - self._measure_accuracy(model))

    def _measure_accuracy(self, model: Model) -> float:
        if not self._dataset:
            return 0
        return compute_accuracy(predict_all(model, self._dataset.images, SCORING_OPTIONS, "Scoring"), self._dataset)

"""Adding the inputs of `trtship build` to a bundle, because a GPU machine may lack both onnx and ONNX Runtime."""

import logging
from collections.abc import Callable, Sequence

from trtship.bundle import BundleWriter, EngineBindings, EngineGraph, ModelSpec, Precision, get_model_filename
from trtship.bundle.manifest import REFERENCE_FILE
from trtship.export.samples import get_reference_image_paths
from trtship.graphs.concatenations import remove_concatenations
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.engine_io import convert_engine_io
from trtship.graphs.fp16 import convert_to_fp32
from trtship.graphs.runner import GraphRunner
from trtship.graphs.simulation import simulate_engine_graph
from trtship.progress import track_step
from trtship.runtime.imaging.decoding import preprocess_image
from trtship.runtime.imaging.preprocessing import normalize_pixels
from trtship.runtime.parity import TOLERANCE
from trtship.runtime.reference import ReferenceOutputs, RunNetwork
from trtship.types import Float32Array

log = logging.getLogger(__name__)

# The extra relative error allowed for a rewritten graph. It rounds differently, and one changed INT8 value propagates
# through the later layers. An incorrect rewrite has a far larger error.
_VARIANT_ERROR_MARGIN = {Precision.FP16: 0.005, Precision.INT8: 0.02}


def add_engine_graphs(writer: BundleWriter) -> None:
    """Add the reference outputs, and each precision's engine graphs and error limit, where they are missing."""
    spec, source_filename = writer.manifest.description, get_model_filename(Precision.FP32)
    with track_step("Preparing the engine graphs"):
        if writer.get_integrity_error(REFERENCE_FILE):
            images = [preprocess_image(path, spec.preprocessing) for path in get_reference_image_paths()]
            run_network = _add_normalization(GraphRunner(writer.read(source_filename)), spec)
            reference = ReferenceOutputs.from_network(images, run_network, spec)
            del run_network  # free the session's memory
            writer.add_file(REFERENCE_FILE, reference.to_bytes(), made_from=source_filename)
        reference = ReferenceOutputs.from_bytes(writer.read(REFERENCE_FILE))
        for precision in writer.manifest.precisions:
            if precision != Precision.FP32 and writer.manifest.files[get_model_filename(precision)].error_limit is None:
                _add_variants(writer, precision, reference)


def _add_variants(writer: BundleWriter, precision: Precision, reference: ReferenceOutputs) -> None:
    spec, source_filename = writer.manifest.description, get_model_filename(precision)
    float32_bindings, content = EngineBindings.from_model_spec(spec), writer.read(source_filename)

    def measure_simulated_error(graph: bytes, bindings: EngineBindings) -> float:
        return reference.compute_error(_add_normalization(simulate_engine_graph(graph, bindings, spec), spec), spec)

    def add_variant(variant: EngineGraph, graph: bytes, bindings: EngineBindings) -> None:
        """Store `graph` if its simulated error is acceptable. Its engine may be built without a GPU to verify it."""
        filename = get_model_filename(precision, variant)
        if (error := measure_simulated_error(graph, bindings)) > 2 * baseline_error + _VARIANT_ERROR_MARGIN[precision]:
            log.warning(
                "Skipping %s: relative error %.1e, but %.1e before the rewrite.", filename, error, baseline_error
            )
            return
        writer.add_file(filename, graph, made_from=source_filename)
        writer.update_record(filename, bindings=bindings)

    # The limit has a margin because an engine rounds at other nodes than the simulation, and may accumulate in FP16.
    baseline_error = measure_simulated_error(content, float32_bindings)
    writer.update_record(source_filename, error_limit=round(TOLERANCE[Precision.FP16] + 2 * baseline_error, 4))
    model = parse_model(content)
    bindings = convert_engine_io(model, spec)
    if bindings != float32_bindings:
        add_variant(EngineGraph.DEFAULT, serialize_model(model), bindings)
    if precision == Precision.INT8:
        add_variant(EngineGraph.FP32_SCALES, serialize_model(convert_to_fp32(parse_model(content))), float32_bindings)
    elif remove_concatenations(model):
        add_variant(EngineGraph.TURING, serialize_model(model), bindings)


def _add_normalization(run_graph: Callable[[Float32Array], Sequence[Float32Array]], spec: ModelSpec) -> RunNetwork:
    return lambda pixels: run_graph(normalize_pixels(pixels, spec.preprocessing))

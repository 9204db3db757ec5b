"""Exporting a model to a bundle's FP32 and FP16 graphs, with a parity check of each against the source model."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace
from torch import nn

from trtship.bundle import (
    BundleWriter,
    EngineGraph,
    ModelSpec,
    Precision,
    QuantizationTarget,
    create_bundle,
    get_model_filename,
)
from trtship.errors import ExportError
from trtship.export.engine_graphs import add_engine_graphs
from trtship.export.export_source import ExportSource, open_source
from trtship.export.fp16_conversion import create_fp16_graphs
from trtship.export.module_outputs import reshape_graph_outputs, set_squeeze_axes
from trtship.export.options import ExportOptions
from trtship.export.parity import check_parity
from trtship.export.prequantized import import_qdq_model, is_quantized, remove_qdq_nodes
from trtship.export.samples import generate_probe_inputs
from trtship.export.sources.onnx_module import OnnxModule
from trtship.export.sources.registry import ModelSource
from trtship.export.tracing import trace_module
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.fp16 import emulate_fp16
from trtship.graphs.fp32_gemm import replace_fp32_gemms
from trtship.graphs.overflow import find_fp32_nodes
from trtship.progress import track_step
from trtship.types import StrPath

log = logging.getLogger(__name__)


def export(model: ModelSource, output: StrPath, options: ExportOptions) -> None:
    """Write a bundle with the graphs of `model` to `output`, without calibration or engines."""
    with export_bundle(open_source(model, output, options)):
        pass


@contextmanager
def export_bundle(source: ExportSource, images: Sequence[Path] = ()) -> Iterator[BundleWriter]:
    """Export `source`, and yield the writer of the new bundle so that later stages can add files to it.

    `images` are additional inputs for finding the nodes that would overflow in FP16.
    """
    module, spec = source.module, source.manifest.description
    with track_step("Tracing to ONNX"):
        graph = _create_graph(module, spec)
        fp32 = serialize_model(remove_qdq_nodes(graph.clone()))
    with track_step("Checking parity with the source model"):
        check_parity(module, fp32, Precision.FP32, spec)
    with track_step("Converting to FP16"):
        fp32_nodes = find_fp32_nodes(fp32, generate_probe_inputs(spec.preprocessing, images))
        try:
            fp16 = create_fp16_graphs(module, fp32, spec, fp32_nodes)
            manifest = replace(source.manifest, fp32_nodes=fp16.added_fp32_nodes)
        except ExportError as error:
            log.warning("FP16 is omitted from the bundle. %s", error.reason)
            fp16, omitted = None, {Precision.FP16: error.reason}
            manifest = replace(source.manifest, default_precision=Precision.FP32, omitted_precisions=omitted)
    with create_bundle(source.bundle_path, manifest) as writer:
        fp32_filename, fp16_filename = get_model_filename(Precision.FP32), get_model_filename(Precision.FP16)
        emulated_filename = get_model_filename(Precision.FP16, QuantizationTarget.ONNXRUNTIME)
        writer.add_file(fp32_filename, fp32, made_from=None)
        if fp16:
            writer.add_file(fp16_filename, fp16.graph, made_from=fp32_filename)
            writer.add_file(emulated_filename, fp16.emulated_graph, made_from=fp16_filename)
        if is_quantized(graph):
            import_qdq_model(writer, graph, fp32_nodes.union(manifest.fp32_nodes))
        del graph, fp32, fp16  # free their memory for the later stages
        _add_gemm_free_graph(writer, module)
        add_engine_graphs(writer)
        yield writer


def _create_graph(module: nn.Module, spec: ModelSpec) -> ir.Model:
    """Return the graph of `module`, with a dynamic batch axis and the outputs of `spec`."""
    if isinstance(module, OnnxModule):
        return module.to_dynamic_batch_graph(spec)
    model = trace_module(module, spec)
    set_squeeze_axes(model)
    reshape_graph_outputs(model, spec, [value.shape.dims if value.shape else None for value in model.graph.outputs])
    return model


def _add_gemm_free_graph(writer: BundleWriter, module: nn.Module) -> None:
    """Add a variant of the default graph that TensorRT-RTX can build for sm75, if that graph has an FP32 GEMM."""
    spec, precision = writer.manifest.description, writer.manifest.default_precision
    source_filename, filename = get_model_filename(precision), get_model_filename(precision, EngineGraph.NO_FP32_GEMM)
    model = parse_model(writer.read(source_filename))
    if not replace_fp32_gemms(model, spec.input_shape):
        return
    content = serialize_model(model)
    try:
        check_parity(
            module, serialize_model(emulate_fp16(parse_model(content))), precision, spec, log_level=logging.DEBUG
        )
    except ExportError as error:
        log.warning("Skipping %s. %s", filename, error.reason)
    else:
        writer.add_file(filename, content, made_from=source_filename)

"""The output of `inspect`, which every command that writes a bundle also prints."""

from collections.abc import Sequence

from trtship.bundle import AccuracyCheck, InputSpec, Manifest, Precision, QuantizationTarget, Resize
from trtship.bundle.calibration_record import METHOD_PREQUANTIZED
from trtship.bundle.input_spec import to_height_width
from trtship.cli.tables.rendering import TableColumn, format_optional, print_paragraph, print_table, truncate_text
from trtship.inspection import BundleInspection

_FIELD_NAME_WIDTH = 13
_LABEL_LIST_WIDTH = 78


def print_inspection(inspection: BundleInspection) -> None:
    _print_summary(inspection)
    _print_files(inspection)
    if inspection.manifest.checks:
        _print_accuracy_drops(inspection.manifest.checks)
        _print_output_similarity(inspection.manifest.checks)


def _print_summary(inspection: BundleInspection) -> None:
    manifest, calibration = inspection.manifest, inspection.calibration
    spec = manifest.description
    fields = {
        "source": manifest.source.model or "a torch.nn.Module passed from Python",
        "task": spec.task,
        "labels": f"{len(spec.labels)}: {truncate_text('; '.join(spec.labels), _LABEL_LIST_WIDTH)}",
        **_format_input_fields(spec.preprocessing),
        "outputs": ", ".join(f"{name} {shape}" for name, shape in spec.outputs.items()),
        **_format_precision_fields(manifest),
        "defaults": ", ".join(
            f"{precision} on {target}" for target, precision in inspection.default_precisions.items()
        ),
    }
    if calibration and calibration.method == METHOD_PREQUANTIZED:
        fields["calibration"] = "INT8 scales imported from the source model"
    elif calibration:
        fields["calibration"] = f"{len(calibration.images)} images, method {calibration.method}"
    for name, value in fields.items():
        print_paragraph(value, prefix=name.ljust(_FIELD_NAME_WIDTH), indent=_FIELD_NAME_WIDTH)


def _format_input_fields(input_spec: InputSpec) -> dict[str, str]:
    resized_height, resized_width = to_height_width(input_spec.resize_to)
    resize_to = resized_height if resized_height == resized_width else f"{resized_height}x{resized_width}"
    fields = {
        "input": f"{input_spec.height}x{input_spec.width}, {input_spec.resize} after {input_spec.interpolation} "
        f"resize to {resize_to}",
        "channels": "1, greyscale" if input_spec.channels == 1 else f"3, {input_spec.channel_order.upper()}",
    }
    if input_spec.resize == Resize.LETTERBOX:
        fields["padding"] = f"value {input_spec.pad_value}, image aligned {input_spec.pad_align}"
    fields["mean, std"] = f"{_format_floats(input_spec.mean)}, {_format_floats(input_spec.std)}"
    return fields


def _format_floats(values: Sequence[float]) -> str:
    """Format `values` as a tuple, with at most 6 significant digits each."""
    return f"({', '.join(str(float(f'{value:.6g}')) for value in values)})"


def _format_precision_fields(manifest: Manifest) -> dict[str, str]:
    fields = {"precisions": ", ".join(manifest.precisions)}
    for precision, reason in manifest.omitted_precisions.items():
        fields[f"{precision} omitted"] = reason
    if node_count := len(manifest.fp32_nodes):
        fields["fp32 nodes"] = f"{node_count} kept in FP32 to pass the FP16 parity check"
    return fields


def _print_files(inspection: BundleInspection) -> None:
    records = inspection.manifest.files
    columns = [
        TableColumn("file", "The path relative to the bundle.", list(records), is_numeric=False),
        TableColumn("MB", "The size in megabytes.", [f"{record.size / 1e6:.1f}" for record in records.values()]),
        TableColumn(
            "hash",
            "Whether the file matches its SHA-256 in the manifest. A missing or stale file also fails.",
            ["FAILED" if filename in inspection.integrity_errors else "ok" for filename in records],
            is_numeric=False,
        ),
        TableColumn(
            "details",
            "For an INT8 graph, the percentage of multiply-accumulates (MACs) in INT8, and the layers excluded from "
            "quantization to meet the accuracy budget. For an engine, its library, its maximum batch size, and the "
            "GPU on which its outputs were verified.",
            [_format_file_details(inspection, filename) for filename in records],
            is_numeric=False,
            can_wrap=True,
        ),
    ]
    print_table("Files", columns)


def _format_file_details(inspection: BundleInspection, filename: str) -> str:
    record = inspection.manifest.files[filename]
    if engine := record.engine:
        verification = f"verified on {record.verification.hardware}" if record.verification else "not verified"
        return f"{engine.library} {engine.version}, max batch {engine.max_batch}, {verification}"
    for target, graph in inspection.calibration.graphs.items() if inspection.calibration else ():
        if graph.file == filename:
            details = f"{graph.int8_share:.0%} INT8"
            if layer_count := len(graph.excluded_layers):
                precision = Precision.FP16 if target == QuantizationTarget.TENSORRT else Precision.FP32
                details += f", {layer_count} {'layer' if layer_count == 1 else 'layers'} kept in {precision.upper()}"
            return details
    return ""


def _create_graph_column(checks: Sequence[AccuracyCheck]) -> TableColumn:
    legend = "The backend and precision."
    if any(check.simulated for check in checks):
        legend += " * means simulated on the CPU, because the backend was unavailable."
    cells = [f"{check.backend} {check.precision}{'*' if check.simulated else ''}" for check in checks]
    return TableColumn("graph", legend, cells, is_numeric=False)


def _print_accuracy_drops(checks: Sequence[AccuracyCheck]) -> None:
    drop_legend = "The accuracy drop from FP32 in points. Positive is worse."
    if estimated_count := sum(check.fp32 is None for check in checks):
        # A simulated check never replaces one from the real backend, so only some checks may have had labels.
        names = ", ".join(f"{check.backend} {check.precision}" for check in checks if check.fp32 is None)
        subject = "It" if estimated_count == len(checks) else f"For {names}, it"
        drop_legend += f" {subject} is estimated from the outputs, without labels."
    columns = [
        _create_graph_column(checks),
        TableColumn("drop", drop_legend, [f"{check.drop:z.2f}" for check in checks]),
        TableColumn(
            "95% CI",
            "The 95% confidence interval of the drop.",
            [f"{check.low:z.2f} to {check.high:z.2f}" for check in checks],
        ),
        TableColumn("budget", "The maximum allowed drop (--max-drop).", [f"{check.budget:g}" for check in checks]),
        TableColumn(
            "allowed",
            "Whether --precision auto may select this graph.",
            ["no" if check.refusal else "yes" for check in checks],
            is_numeric=False,
        ),
        TableColumn(
            "verdict",
            "met if the whole interval is within the budget; missed if it is above the budget, or if scores or recall "
            "differ too much from FP32; inconclusive if the images are insufficient to decide.",
            [_format_verdict(check) for check in checks],
            is_numeric=False,
            can_wrap=True,
        ),
    ]
    print_table(f"Accuracy drop from FP32 ({checks[-1].metric})", columns)


def _format_verdict(check: AccuracyCheck) -> str:
    return f"{check.verdict} (needs about {check.images_needed:,} images)" if check.images_needed else check.verdict


def _print_output_similarity(checks: Sequence[AccuracyCheck]) -> None:
    threshold = f"confidence {checks[-1].confidence:g}"
    columns = [
        _create_graph_column(checks),
        TableColumn("images", "The number of validation images.", [str(check.images) for check in checks]),
        TableColumn(
            "scores",
            f"The sum of the scores above {threshold}, relative to FP32.",
            [format_optional(check.scores, ".1%") for check in checks],
        ),
        TableColumn(
            "recall",
            f"The recall at {threshold}, relative to FP32.",
            [format_optional(check.recall, ".1%") for check in checks],
        ),
        TableColumn(
            "agreement",
            "The percentage of confidence that this graph and FP32 assign to the same predictions.",
            [format_optional(check.agreement, ".1%") for check in checks],
        ),
    ]
    print_table("Output similarity to FP32", columns)

"""The output of `evaluate`."""

from typing import TYPE_CHECKING

from trtship.cli.tables.rendering import TableColumn, format_optional, print_paragraph, print_table, truncate_text

if TYPE_CHECKING:
    from trtship.evaluation.metrics.class_report import OperatingPoint
    from trtship.evaluation.report import Evaluation

_MAX_LABEL_WIDTH = 40
_MAX_CONFUSION_ROWS = 10


def print_evaluation(evaluation: "Evaluation", min_precision: float | None, min_recall: float | None) -> None:
    """Print the metrics and the most frequent errors, and per-class thresholds for each target that is not None."""
    print_paragraph(f"{evaluation.model}, {evaluation.images} images")
    print_paragraph("  ".join(f"{name} {value:.2f}" for name, value in evaluation.metrics.items()))
    _print_class_metrics(evaluation)
    if min_precision is not None or min_recall is not None:
        _print_thresholds(evaluation, min_precision, min_recall)
    _print_confusions(evaluation)


def _create_class_column(evaluation: "Evaluation") -> TableColumn:
    labels = [truncate_text(report.label, _MAX_LABEL_WIDTH) for report in evaluation.classes]
    return TableColumn("class", "The class name.", labels, is_numeric=False)


def _print_class_metrics(evaluation: "Evaluation") -> None:
    reports = evaluation.classes
    predictions = "top-1 predictions"
    if evaluation.confidence is not None:
        predictions = f"predictions above confidence {evaluation.confidence:g}"
    ap_heading, ap_legend = "AP", "The average precision: the area under the precision-recall curve."
    if "mAP50" in evaluation.metrics:
        ap_heading, ap_legend = "AP50", "The average precision at IoU 0.5."
    columns = [
        _create_class_column(evaluation),
        TableColumn("instances", "The number of ground-truth instances.", [str(report.objects) for report in reports]),
        TableColumn(
            "precision",
            f"The percentage of {predictions} that are correct. Blank if there are none.",
            [format_optional(report.precision, ".1f") for report in reports],
        ),
        TableColumn(
            "recall",
            f"The percentage of instances matched by {predictions}.",
            [f"{report.recall:.1f}" for report in reports],
        ),
        TableColumn(ap_heading, ap_legend, [f"{report.ap50:.1f}" for report in reports]),
        TableColumn(
            "AP50-95",
            "The average precision, averaged over IoU thresholds from 0.5 to 0.95.",
            [format_optional(report.ap50_95, ".1f") for report in reports],
        ),
    ]
    print_table("Per-class metrics", columns)


def _print_thresholds(evaluation: "Evaluation", min_precision: float | None, min_recall: float | None) -> None:
    columns = [_create_class_column(evaluation)]
    operating_point_legend = "P and R are the precision and recall at that threshold, in percent."
    if min_precision is not None:
        legend = f"The threshold with the highest recall at a precision of at least {min_precision:g}."
        cells = [_format_operating_point(report.for_precision) for report in evaluation.classes]
        columns.append(TableColumn("for precision", f"{legend} {operating_point_legend}", cells, is_numeric=False))
    if min_recall is not None:
        legend = f"The highest threshold with a recall of at least {min_recall:g}."
        cells = [_format_operating_point(report.for_recall) for report in evaluation.classes]
        columns.append(TableColumn("for recall", f"{legend} {operating_point_legend}", cells, is_numeric=False))
    print_table("Per-class confidence thresholds", columns)


def _format_operating_point(point: "OperatingPoint | None") -> str:
    return f"{point.confidence:.4f} (P {point.precision:.0f}, R {point.recall:.0f})" if point else "unreachable"


def _print_confusions(evaluation: "Evaluation") -> None:
    def format_label(class_id: int | None) -> str:
        return "(background)" if class_id is None else truncate_text(evaluation.labels[class_id], _MAX_LABEL_WIDTH)

    errors = [cell for cell in evaluation.confusion if cell.truth != cell.predicted][:_MAX_CONFUSION_ROWS]
    truth_legend, predicted_legend = "The labelled class.", "The predicted class."
    if any(cell.truth is None for cell in errors):
        truth_legend += " (background) means a false positive."
    if any(cell.predicted is None for cell in errors):
        predicted_legend += " (background) means a false negative."
    columns = [
        TableColumn("ground truth", truth_legend, [format_label(cell.truth) for cell in errors], is_numeric=False),
        TableColumn(
            "prediction", predicted_legend, [format_label(cell.predicted) for cell in errors], is_numeric=False
        ),
        TableColumn("count", "The number of occurrences.", [str(cell.count) for cell in errors]),
    ]
    print_table("Most frequent errors", columns)

"""Plots that compare FP32 with a lower precision on a labelled dataset."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from trtship.benchmarks.html_report.plotting import FIGURE_WIDTH_INCHES, render_as_svg, truncate_label
from trtship.benchmarks.tasks.base import AccuracyPlotKind
from trtship.evaluation.report import Evaluation

_MAX_CURVE_CLASSES = 5
_MAX_MATRIX_CLASSES = 12
_COLUMN_COUNT = 3
_CURVE_COLORS = ("#555555", "#d55e00")


@render_as_svg
def plot_precision_recall(evaluations: Sequence[Evaluation]) -> Figure:
    """Plot the mean curve, and the curves of the classes with the most ground-truth objects."""
    classes = evaluations[0].classes
    frequent_indices = sorted(range(len(classes)), key=lambda index: -classes[index].objects)[:_MAX_CURVE_CLASSES]
    panels = [
        (f"{truncate_label(classes[index].label, 20)} ({classes[index].objects})", [index])
        for index in frequent_indices
    ]
    if len(classes) > 1:
        panels.insert(0, (f"Mean of {len(classes)} classes", list(range(len(classes)))))
    row_count = math.ceil(len(panels) / _COLUMN_COUNT)
    figure = Figure((FIGURE_WIDTH_INCHES, 0.4 + 2.3 * row_count), layout="constrained")
    for panel_index, (title, class_indices) in enumerate(panels):
        axes = figure.add_subplot(row_count, _COLUMN_COUNT, panel_index + 1)
        axes.set(title=title, xlabel="Recall (%)", xlim=(0, 100), ylim=(0, 102))
        for evaluation, color in zip(evaluations, _CURVE_COLORS, strict=False):
            curve = np.mean([evaluation.classes[index].curve for index in class_indices], axis=0)
            axes.plot(curve, color=color, linewidth=1.2, label=evaluation.model if panel_index == 0 else None)
        axes.set_ylabel("Precision (%)" if panel_index % _COLUMN_COUNT == 0 else "")
        axes.grid()
    figure.legend(loc="outside upper left", ncols=2)
    return figure


@render_as_svg
def plot_confusion_matrices(evaluations: Sequence[Evaluation]) -> Figure:
    """Plot one matrix for each evaluation. Classes beyond `_MAX_MATRIX_CLASSES` share the last row and column."""
    class_ids = _rank_confused_classes(evaluations)
    is_truncated = len(class_ids) > _MAX_MATRIX_CLASSES
    class_ids = class_ids[:_MAX_MATRIX_CLASSES] if is_truncated else sorted(class_ids)
    matrix_indices: dict[int | None, int] = {class_id: index for index, class_id in enumerate(class_ids)}
    names = [truncate_label(evaluations[0].labels[class_id].partition(",")[0], 18) for class_id in class_ids]
    if is_truncated:
        names.append("(other classes)")
    figure = Figure((FIGURE_WIDTH_INCHES, 2.6 + 0.2 * len(names)), layout="constrained")
    for panel_index, evaluation in enumerate(evaluations):
        counts = np.zeros((len(names), len(names)), int)
        for cell in evaluation.confusion:
            row, column = (matrix_indices.get(class_id, -1) for class_id in (cell.truth, cell.predicted))
            if (row, column) != (-1, -1):  # that cell would mix correct and incorrect predictions
                counts[row, column] += cell.count
        axes = figure.add_subplot(1, len(evaluations), panel_index + 1, title=evaluation.model, xlabel="Prediction")
        row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        edges = np.arange(len(names) + 1) - 0.5
        axes.pcolormesh(edges, edges, row_fractions, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(counts).tolist():
            color = "white" if row_fractions[row, column] > 0.6 else "black"
            axes.text(column, row, counts[row, column], color=color, ha="center", va="center")
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names if panel_index == 0 else [""] * len(names))
        axes.set_ylabel("Ground truth" if panel_index == 0 else "")
        axes.invert_yaxis()
    return figure


def _rank_confused_classes(evaluations: Sequence[Evaluation]) -> list[int]:
    """Return every class id in the confusion matrices, ordered by its most frequent misclassification."""
    error_counts = Counter[tuple[int | None, int | None]]()
    for evaluation in evaluations:
        for cell in evaluation.confusion:
            error_counts[cell.truth, cell.predicted] += 0 if cell.truth == cell.predicted else cell.count
    class_ids = (class_id for pair, _ in error_counts.most_common() for class_id in pair if class_id is not None)
    return list(dict.fromkeys(class_ids))


class AccuracySection(NamedTuple):
    title: str
    caption: str
    plot_evaluations: Callable[[Sequence[Evaluation]], Markup]


ACCURACY_SECTIONS = {
    AccuracyPlotKind.CONFUSION_MATRIX: AccuracySection(
        "Confusion matrix",
        f"Cells hold image counts, shaded by their fraction of the row. With more than {_MAX_MATRIX_CLASSES} classes, "
        "only those in the most frequent misclassifications are shown.",
        plot_confusion_matrices,
    ),
    AccuracyPlotKind.PRECISION_RECALL: AccuracySection(
        "Precision-recall curves",
        f"Up to {_MAX_CURVE_CLASSES} of the most frequent classes are shown, with their ground-truth counts.",
        plot_precision_recall,
    ),
}

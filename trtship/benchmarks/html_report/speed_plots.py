"""Latency, throughput and per-layer plots. Color identifies the backend; marker and line style, the precision."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

from trtship.benchmarks.accuracy import AccuracyDrop
from trtship.benchmarks.html_report.layer_profiling import LayerTime
from trtship.benchmarks.html_report.plotting import create_figure, render_as_svg, truncate_label
from trtship.benchmarks.html_report.stage_timing import STAGE_NAMES
from trtship.benchmarks.report import BenchmarkResult
from trtship.benchmarks.runners import EAGER_PYTORCH
from trtship.bundle.calibration_record import QuantizedGraphRecord

_BACKEND_COLORS = {EAGER_PYTORCH: "#555555", "tensorrt": "#009e73", "onnxruntime": "#d55e00", "openvino": "#0072b2"}
_DEFAULT_COLOR = "#cc79a7"
_PRECISION_STYLES = {"fp32": ("o", ":"), "fp16": ("^", "--"), "int8": ("s", "-")}  # marker and line style
_STAGE_COLORS = ("#e69f00", "#f0e442", "#0072b2", "#cc79a7")
_MAX_PLOTTED_LAYERS = 12


@render_as_svg
def plot_accuracy_drop_vs_latency(
    results: Sequence[BenchmarkResult], drops: Mapping[str, AccuracyDrop | None], metric: str, budget: float
) -> Figure:
    """Plot each result whose entry in `drops`, by result name, is not None."""
    figure, axes = create_figure()
    for result in results:
        if drop := drops[result.name]:
            axes.plot(result.latency_ms, drop.points, markersize=8, **_get_line_style(result, linestyle=""))
    axes.axhline(budget, color="#b00020", linewidth=1, label=f"accuracy budget ({budget:g})")
    axes.margins(0.1, 0.15)
    axes.set(xlabel="Median latency at batch size 1 (ms)", ylabel=f"{metric} drop from FP32 (points)")
    _scale_latency_axis(axes)
    return _add_grid_and_legend(figure, axes)


@render_as_svg
def plot_throughput(results: Sequence[BenchmarkResult]) -> Figure:
    figure, axes = create_figure()
    for result in results:
        throughputs = [timing.images_per_second for timing in result.end_to_end.values()]
        axes.plot(list(result.end_to_end), throughputs, **_get_line_style(result))
    batch_sizes = sorted({batch_size for result in results for batch_size in result.end_to_end})
    axes.set_xscale("log", base=2)
    axes.set_xticks(batch_sizes, map(str, batch_sizes))
    axes.set_xticks([], minor=True)
    axes.set(xlabel="Batch size", ylabel="Throughput (images/s)", ylim=0)
    return _add_grid_and_legend(figure, axes)


@render_as_svg
def plot_latency_cdf(results: Sequence[BenchmarkResult], latency_samples: Mapping[str, Sequence[float]]) -> Figure:
    """Plot the empirical CDF of `latency_samples`, which holds seconds by result name."""
    figure, axes = create_figure()
    for result in results:
        axes.ecdf(1000 * np.array(latency_samples[result.name]), **_get_line_style(result, marker=""))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="Latency at batch size 1 (ms)", ylabel="Cumulative percentage of calls")
    _scale_latency_axis(axes)
    return _add_grid_and_legend(figure, axes)


@render_as_svg
def plot_stage_times(stage_ms: Mapping[str, Sequence[float]]) -> Figure:
    """Plot one stacked bar for each result name in `stage_ms`, whose values follow the order of `STAGE_NAMES`."""
    figure, axes = create_figure(0.9 + 0.32 * len(stage_ms))
    durations = np.array(list(stage_ms.values()))
    offsets, totals = durations.cumsum(axis=1) - durations, durations.sum(axis=1)
    for name, color, widths, left in zip(STAGE_NAMES, _STAGE_COLORS, durations.T, offsets.T, strict=True):
        bars = axes.barh(list(stage_ms), widths, left=left, color=color, label=name)
    axes.bar_label(bars, [f"{total:.1f}" for total in totals], padding=3)
    axes.set(xlabel="Mean time per image (ms)", xlim=(0, 1.08 * totals.max()))
    axes.invert_yaxis()
    figure.legend(loc="outside right upper")
    return figure


@render_as_svg
def plot_slowest_layers(layers: Sequence[LayerTime]) -> Figure:
    """Plot the start of `layers`, which must be sorted slowest first."""
    total_ms, slowest = sum(layer.ms for layer in layers), layers[:_MAX_PLOTTED_LAYERS]
    names = [
        truncate_label(layer.name, 36) + (f" ({truncate_label(layer.operator)})" if layer.operator else "")
        for layer in slowest
    ]
    percentages = [f"{layer.ms / total_ms:.1%}" for layer in slowest]
    return _draw_bar_chart(names, [layer.ms for layer in slowest], percentages, "Time (ms)")


@render_as_svg
def plot_layer_sensitivity(graph: QuantizedGraphRecord) -> Figure:
    groups, excluded_layers = graph.sensitivities, set(graph.excluded_layers)
    names = [truncate_label(" + ".join(group.layers), 48) for group in groups]
    bar_labels = ["excluded from INT8" if excluded_layers.issuperset(group.layers) else "" for group in groups]
    percentages = [100 * group.error_fraction for group in groups]
    return _draw_bar_chart(
        names, percentages, bar_labels, "Predicted output error (% of the error with all layers in INT8)"
    )


def _draw_bar_chart(names: Sequence[str], values: Sequence[float], bar_labels: Sequence[str], xlabel: str) -> Figure:
    figure, axes = create_figure(0.8 + 0.22 * len(names))
    axes.bar_label(axes.barh(range(len(names)), values, tick_label=names, color="#0072b2"), bar_labels, padding=3)
    axes.margins(x=0.4, y=0.02)
    axes.set_xlabel(xlabel)
    axes.invert_yaxis()
    return figure


def _get_line_style(result: BenchmarkResult, **overrides: str) -> dict[str, Any]:
    marker, linestyle = _PRECISION_STYLES[result.precision]
    color = _BACKEND_COLORS.get(result.backend, _DEFAULT_COLOR)
    return {"label": result.name, "color": color, "marker": marker, "linestyle": linestyle, **overrides}


def _scale_latency_axis(axes: Axes) -> None:
    """Use a logarithmic x axis if the data spans more than a factor of 10, and otherwise a linear one from 0."""
    min_ms, max_ms = axes.dataLim.intervalx
    if max_ms > 10 * min_ms:
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
    else:
        axes.set_xlim(0)


def _add_grid_and_legend(figure: Figure, axes: Axes) -> Figure:
    axes.grid()
    figure.legend(loc="outside right upper")
    return figure

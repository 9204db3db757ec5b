"""The output of `bench`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trtship.cli.tables.rendering import (
    TableColumn,
    escape_control_characters,
    format_optional,
    print_paragraph,
    print_table,
)

if TYPE_CHECKING:
    from trtship.benchmarks.report import BenchmarkReport, BenchmarkResult
    from trtship.timing import Timing


def print_benchmark(report: "BenchmarkReport") -> None:
    print()
    for component, description in report.hardware.items():
        if component != "system":
            print_paragraph(f"{component.upper()}: {description}", indent=2)
    timed_rows = [row for row in report.rows if row.end_to_end]
    _print_latency(timed_rows)
    _print_throughput(timed_rows, report.settings["batch_sizes"])
    if report.metric:
        _print_accuracy(report, report.metric)
    for messages in (report.notes, [report.recommendation.headline, *report.recommendation.reasons]):
        if messages:
            print()
        for message in messages:
            _print_message(message)
    if report.regressions == []:
        print("\nNo regressions from the baseline.")


def _create_runner_column(rows: Sequence["BenchmarkResult"]) -> TableColumn:
    names = [row.name for row in rows]
    legend = "The backend and precision."
    if any("(emulated)" in name for name in names):
        legend += " Emulated FP16 has FP16 rounding, but not its speed."
    if any("(simulated)" in name for name in names):
        legend += " A simulated graph ran on the CPU, because its backend was unavailable."
    return TableColumn("runner", legend, names, is_numeric=False, can_wrap=True)


def _print_latency(rows: Sequence["BenchmarkResult"]) -> None:
    timings = [row.end_to_end[1] for row in rows]
    percentile_legend = "Percentiles of the end-to-end latency, from encoded bytes to result."
    columns = [
        _create_runner_column(rows),
        TableColumn("p50 ms", percentile_legend, [f"{timing.p50_ms:.2f}" for timing in timings]),
        TableColumn("p95 ms", percentile_legend, [f"{timing.p95_ms:.2f}" for timing in timings]),
        TableColumn("p99 ms", percentile_legend, [f"{timing.p99_ms:.2f}" for timing in timings]),
        TableColumn("calls", "The number of timed calls.", [str(timing.calls) for timing in timings]),
        TableColumn(
            "speedup",
            "The p50 latency of eager PyTorch FP32, divided by this row's.",
            [format_optional(row.speedup, ".2f") for row in rows],
        ),
        TableColumn(
            "net ms",
            "The p50 latency of the network, without decoding, preprocessing and post-processing.",
            [f"{row.network[1].p50_ms:.2f}" for row in rows],
        ),
        TableColumn(
            "RSS MiB",
            "The peak resident memory of a new process that loads the model and runs one image.",
            [format_optional(row.memory.host_mib if row.memory else None, ".0f") for row in rows],
        ),
        TableColumn(
            "GPU MiB",
            "The GPU memory of that process, including its CUDA context.",
            [format_optional(row.memory.gpu_mib if row.memory else None, ".0f") for row in rows],
        ),
    ]
    print_table("Latency and memory at batch size 1", columns)


def _print_throughput(rows: Sequence["BenchmarkResult"], batch_sizes: Sequence[int]) -> None:
    columns = [_create_runner_column(rows)]
    for heading_prefix, legend, row_timings in (
        ("batch", "The end-to-end throughput at that batch size.", [row.end_to_end for row in rows]),
        ("net", "The throughput of the network alone at that batch size.", [row.network for row in rows]),
    ):
        for batch_size in batch_sizes:
            cells = [_format_throughput(timings.get(batch_size)) for timings in row_timings]
            columns.append(TableColumn(f"{heading_prefix} {batch_size}", legend, cells))
    print_table("Throughput in images per second", columns)


def _format_throughput(timing: "Timing | None") -> str:
    return f"{timing.images_per_second:.1f}" if timing else ""


def _print_accuracy(report: "BenchmarkReport", metric: str) -> None:
    rows = [row for row in report.rows if row.accuracy is not None]
    drops = [None if row.accuracy_change is None else -row.accuracy_change for row in rows]
    columns = [
        _create_runner_column(rows),
        TableColumn(metric, "The accuracy, from 0 to 100.", [format_optional(row.accuracy, ".2f") for row in rows]),
        TableColumn(
            "drop",
            "The accuracy drop from eager PyTorch FP32 in points. Positive is worse.",
            [format_optional(drop, "z.2f") for drop in drops],
        ),
    ]
    print_table(f"Accuracy on {report.scored_images} images", columns)


def _print_message(message: str) -> None:
    """Word-wrap `message`. A trailing "Run: COMMAND" is printed unwrapped on a new line, so that it can be copied."""
    text, separator, command = message.partition(" Run: ")
    print_paragraph(text, indent=2)
    if separator:
        print(f"  Run: {escape_control_characters(command)}")

"""The `bench` command."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from trtship.bundle.atomic import check_writable, write_file
from trtship.cli import options
from trtship.cli.console import print_json, show_progress_bars
from trtship.cli.tables.benchmark import print_benchmark
from trtship.errors import OptionError, RegressionError


def benchmark_bundle(
    bundle: options.BundleArgument,
    data: options.DatasetOption = None,
    images: Annotated[
        Path | None, Option(help="A directory of images to time. Default: those of --data, or the sample images.")
    ] = None,
    model: options.SourceModelOption = None,
    weights: options.SourceWeightsOption = None,
    device: options.DeviceOption = "auto",
    batch_size: Annotated[list[int], Option(help="A batch size to time. Repeatable.")] = [1, 4, 8],  # noqa: B006
    seconds: Annotated[float, Option(help="The duration of each measurement, in seconds.")] = 3,
    output: Annotated[Path | None, Option("--output", "-o", help="Also write the results to this JSON file.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write an HTML report with plots.")] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="The -o file of an earlier run. Exit with status 1 on a regression from it."),
    ] = None,
    tolerance: Annotated[
        float, Option(help="The allowed increase in latency or memory over --baseline, as a fraction.")
    ] = 0.25,
    max_drop: Annotated[
        float | None,
        Option(metavar="POINTS", help="The maximum accuracy drop from --baseline. Default: the bundle's budget."),
    ] = None,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Benchmark speed, memory and accuracy against eager PyTorch.

    Runs every available backend and precision, and recommends one.
    """
    from trtship.benchmarks.run import bench

    for flag, path in (("--baseline", baseline), ("--report", report)):
        if output and path and output.resolve() == path.resolve():
            raise OptionError(f"-o would overwrite the {flag} file {output}.", remedy="Pass another path to -o.")
    if output:
        check_writable(output)
    with show_progress_bars():
        benchmark = bench(
            bundle,
            data=data,
            images=images,
            model=model,
            weights=weights,
            device=device,
            batch_sizes=batch_size,
            seconds=seconds,
            report=report,
            baseline=baseline,
            tolerance=tolerance,
            max_drop=max_drop,
        )
    if as_json:
        print_json(benchmark.to_dict())
    else:
        print_benchmark(benchmark)
    if output:
        write_file(output, json.dumps(benchmark.to_dict(), indent=1).encode() + b"\n")
    if benchmark.regressions:
        raise RegressionError("\n  ".join([f"Regressions from the baseline {baseline}:", *benchmark.regressions]))

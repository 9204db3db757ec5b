"""The `demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from trtship.cli import options
from trtship.cli.commands.inspection import show_bundle
from trtship.cli.console import show_progress_bars
from trtship.cli.tables.benchmark import print_benchmark
from trtship.cli.tables.demo import print_predictions

_DEFAULT_BUNDLE_PATH = Path("demo.bundle")


def show_demo(
    output: Annotated[
        Path, Option("--output", "-o", metavar="BUNDLE", help="The bundle directory to write.")
    ] = _DEFAULT_BUNDLE_PATH,
    verbose: options.VerboseOption = False,
) -> None:
    """Convert a pretrained ResNet-18 and compare it with PyTorch."""
    from trtship.demo import run_demo

    with show_progress_bars():
        result = run_demo(output)
    show_bundle(str(output))
    print_predictions(result)
    print_benchmark(result.benchmark)

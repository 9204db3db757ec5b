"""The command-line interface: argument parsing and output formatting.

Each command imports its implementation when it runs, so that only that command's optional dependencies are required.
"""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import trtship
from trtship.cli.commands import accuracy, benchmark, conversion, demo, inspection, prediction, serving, training
from trtship.cli.console import configure_logging
from trtship.errors import TrtshipError
from trtship.extras import translate_import_errors

log = logging.getLogger(__name__)

_COMMANDS: dict[str, Callable[..., None]] = {
    "convert": conversion.convert_model,
    "export": conversion.export_model,
    "calibrate": conversion.calibrate_bundle,
    "build": conversion.build_engines,
    "predict": prediction.predict_images,
    "serve": serving.serve_bundle,
    "triton": serving.write_triton_repository,
    "check": accuracy.check_accuracy,
    "evaluate": accuracy.evaluate_bundle,
    "diagnose": accuracy.diagnose_bundle,
    "train": training.train_model,
    "bench": benchmark.benchmark_bundle,
    "inspect": inspection.show_bundle,
    "doctor": inspection.show_environment,
    "demo": demo.show_demo,
}

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command_name, command_function in _COMMANDS.items():
    app.command(name=command_name)(command_function)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(trtship.__version__)
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Convert PyTorch image classifiers and detectors to FP16 and INT8 TensorRT engines, and run them."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv[1:]`). Always raises SystemExit."""
    configure_logging()
    try:
        with translate_import_errors():
            app(conversion.join_channel_values(sys.argv[1:] if arguments is None else arguments), prog_name="trtship")
    except TrtshipError as error:
        log.debug("The command failed with this traceback:", exc_info=True)
        log.error("%s", error)
        sys.exit(1)
    except OSError as error:
        log.error("%s. Check the path, its permissions and the free disk space.", error)
        sys.exit(1)

"""The `predict` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trtship.batch.jsonl_writer import check_paths, predict_to_jsonl, report_failures
from trtship.cli import options
from trtship.cli.console import show_progress_bars
from trtship.cli.options import PREDICT_DEFAULTS
from trtship.errors import OptionError
from trtship.runtime import Screen
from trtship.runtime.loading import LoadConfig
from trtship.runtime.results import PredictOptions


def predict_images(
    bundle: options.BundleArgument,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...", help="Image files, directories, or tar, zip or WARC archives. - reads standard input."
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="The JSON Lines file to write. Default: standard output.")
    ] = None,
    precision: options.PrecisionOption = "auto",
    backend: options.BackendOption = "auto",
    device: options.DeviceListOption = "auto",
    confidence: options.ConfidenceOption = PREDICT_DEFAULTS.confidence,
    iou: options.IouOption = PREDICT_DEFAULTS.iou,
    max_detections: options.MaxDetectionsOption = PREDICT_DEFAULTS.max_detections,
    multi_label: options.MultiLabelOption = False,
    top_k: options.TopKOption = PREDICT_DEFAULTS.top_k,
    draw: Annotated[Path | None, Option(metavar="DIR", help="Write annotated images to this directory.")] = None,
    screen: options.ScreenOption = None,
    screen_label: options.ScreenLabelOption = None,
    screen_threshold: options.ScreenThresholdOption = Screen.threshold,
    exact: options.ExactOption = False,
    ray: Annotated[bool, Option("--ray", help="Distribute inference across a Ray cluster.")] = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Run inference, and write one line of JSON per image.

    The lines are in input order. To resume an interrupted run that used -o, run the same command again.
    """
    predict_options = PredictOptions(confidence, iou, max_detections, multi_label, top_k)
    cascade_screen = options.create_screen(screen, screen_label, screen_threshold)
    config = LoadConfig(bundle, cascade_screen, precision, backend, device, exact, predict_options)
    check_paths(inputs, output, draw)
    if ray and draw:
        raise OptionError(
            "--draw cannot be combined with --ray, because the images are decoded on the workers.",
            remedy="Remove --draw or --ray.",
        )
    with show_progress_bars(enabled=output is not None or not sys.stdout.isatty()):
        if ray:
            from trtship.serving.ray.job import predict_on_ray

            error_counts = predict_on_ray(config, inputs, output)
        else:
            error_counts = predict_to_jsonl(config, inputs, output, draw)
    report_failures(error_counts)

"""The `check`, `evaluate` and `diagnose` commands."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from trtship.cli import options
from trtship.cli.commands.inspection import show_bundle_on_exit
from trtship.cli.console import print_json, show_progress_bars
from trtship.cli.tables.diagnosis import print_stage_comparisons
from trtship.cli.tables.evaluation import print_evaluation


def check_accuracy(
    bundle: options.BundleArgument,
    images: Annotated[
        Path | None, Argument(metavar="[IMAGES]", help="A directory of unlabelled images, instead of --data.")
    ] = None,
    data: options.DatasetOption = None,
    max_drop: options.MaxDropOption = None,
    confidence: options.CheckConfidenceOption = None,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Check each precision's accuracy drop against the budget.

    Runs on this machine's backends, and updates the bundle's default precisions.
    """
    from trtship.calibration.workflow import check

    with show_bundle_on_exit(bundle, as_json):
        check(bundle, images, data=data, max_drop=max_drop, confidence=confidence)


def evaluate_bundle(
    bundle: options.BundleArgument,
    data: Annotated[Path, Argument(metavar="DATASET", help=f"A labelled dataset: {options.DATASET_FORMATS}.")],
    precision: options.PrecisionOption = "auto",
    backend: options.BackendOption = "auto",
    device: options.DeviceOption = "auto",
    confidence: Annotated[
        float | None, Option(help="The confidence threshold for a detector's precision and recall.")
    ] = None,
    min_precision: Annotated[
        float | None, Option(help="Find each class's confidence threshold for this precision, such as 0.9.")
    ] = None,
    min_recall: Annotated[
        float | None, Option(help="Find each class's confidence threshold for this recall, such as 0.9.")
    ] = None,
    exact: options.ExactOption = False,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Compute overall and per-class metrics on a labelled dataset."""
    from trtship.evaluation.report import evaluate

    with show_progress_bars():
        evaluation = evaluate(
            bundle,
            data,
            precision=precision,
            backend=backend,
            device=device,
            confidence=confidence,
            min_precision=min_precision,
            min_recall=min_recall,
            exact=exact,
        )
    if as_json:
        print_json(evaluation.to_dict())
    else:
        print_evaluation(evaluation, min_precision, min_recall)


def diagnose_bundle(
    bundle: options.BundleArgument,
    images: Annotated[
        list[Path] | None,
        Argument(metavar="[INPUT...]", help="Image files or directories. Default: the sample images."),
    ] = None,
    model: options.SourceModelOption = None,
    weights: options.SourceWeightsOption = None,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Find the conversion stage and layers where outputs diverge.

    Exits with status 1 if any stage differs from its reference.
    """
    from trtship.evaluation.diagnosis import diagnose

    with show_progress_bars():
        comparisons = diagnose(bundle, images or (), model=model, weights=weights)
    if as_json:
        print_json({"stages": [asdict(comparison) for comparison in comparisons]})
    else:
        print_stage_comparisons(comparisons)
    if any(comparison.differs for comparison in comparisons):
        raise Exit(1)

"""The `train` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trtship.cli import options
from trtship.cli.console import print_json, show_progress_bars
from trtship.errors import OptionError
from trtship.training.options import Optimizer


def train_model(
    architecture: Annotated[
        str, Argument(metavar="ARCHITECTURE", help="For example se-resnet50, swin-yolov5, yolov5n or resnet50.")
    ],
    dataset: Annotated[Path, Argument(metavar="DATASET", help=f"A labelled dataset: {options.DATASET_FORMATS}.")],
    output: Annotated[Path, Option("--output", "-o", metavar="CHECKPOINT", help="The checkpoint file to write.")],
    epochs: Annotated[
        int | None, Option(help="The number of epochs. Default: 80 for a classifier, 100 for a detector.")
    ] = None,
    size: Annotated[
        int | None, Option(help="The input height and width. Default: 224 for a classifier, 320 for a detector.")
    ] = None,
    batch: Annotated[
        int | None, Option(help="The batch size. Default: 32 for a classifier, 16 for a detector.")
    ] = None,
    optimizer: Annotated[Optimizer, Option(case_sensitive=False, help="The optimizer.")] = Optimizer.ADAM,
    weights: Annotated[Path | None, Option(help="A checkpoint with the initial weights, such as yolov5n.pt.")] = None,
    pretrained: Annotated[bool, Option(help="Whether to initialize from ImageNet weights.")] = True,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="NAME=VALUE", help="Override a hyperparameter. Repeatable.")
    ] = None,
    folds: Annotated[int | None, Option(help="The number of cross-validation folds.")] = None,
    evolve: Annotated[int | None, Option(metavar="N", help="Run a hyperparameter search of N trials.")] = None,
    seed: Annotated[
        int, Option(help="The random seed for initialization and augmentation. It does not affect the dataset split.")
    ] = 0,
    device: options.DeviceOption = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing run with different settings.")] = False,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Train a reference architecture on a labelled dataset.

    To resume an interrupted run, run the same command again.
    """
    hyperparameters = dict(map(_parse_hyperparameter, assignments or ()))
    from trtship.training.run import train

    with show_progress_bars():
        result = train(
            architecture,
            dataset,
            output,
            epochs=epochs,
            size=size,
            batch=batch,
            optimizer=optimizer,
            weights=weights,
            pretrained=pretrained,
            hyperparameters=hyperparameters,
            folds=folds,
            evolve=evolve,
            seed=seed,
            device=device,
            overwrite=overwrite,
        )
    if as_json:
        print_json(asdict(result))
        return
    for metric, value in result.scores.items():
        print(f"{metric} {value:.1f} on {result.validation_images} validation images")
        if result.folds:
            mean, std = result.compute_fold_statistics(metric)
            print(f"{metric} {mean:.1f} ± {std:.1f} over {len(result.folds)} folds (mean ± standard deviation)")
    if evolve:
        print("Best hyperparameters:", *(f"--set {name}={value:.3g}" for name, value in result.hyperparameters.items()))
    print(f"To convert the checkpoint, run: {result.format_convert_command()}")


def _parse_hyperparameter(assignment: str) -> tuple[str, float]:
    name, _, value = assignment.partition("=")
    try:
        return name.strip().lower().replace("-", "_"), float(value)
    except ValueError:
        raise OptionError(
            f"--set must be NAME=NUMBER, got {assignment!r}.", remedy="For example, pass --set learning_rate=0.001."
        ) from None

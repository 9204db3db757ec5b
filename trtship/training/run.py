"""`trtship.train`: trains a named architecture on a dataset, and writes a checkpoint."""

import logging
import shlex
import shutil
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from trtship.bundle import Task
from trtship.bundle.atomic import open_atomic
from trtship.bundle.store import compute_sha256
from trtship.errors import OptionError, TrainingError, parse_choice
from trtship.export.sources.trained_checkpoint import CheckpointMetadata
from trtship.models.architectures import get_architecture
from trtship.runtime.backends.devices import DeviceKind, parse_single_device
from trtship.runtime.cpu import describe_cpu
from trtship.training.evolution import search_hyperparameters
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.initial_weights import resolve_initial_weights
from trtship.training.options import Optimizer, TrainOptions
from trtship.training.run_directory import open_run_directory
from trtship.training.splits import DatasetSplit, split_dataset, write_fold
from trtship.training.tasks import get_training_task
from trtship.training.trainer import MODEL_FILE, TrainingConfig, ValidationScores, build_model, train_fold
from trtship.types import StrPath

log = logging.getLogger(__name__)

_SGD_LEARNING_RATE_FACTOR = 10  # relative to Adam's default


@dataclass(frozen=True)
class TrainingResult:
    """The result of `trtship.train`. Its fields are the keys that `trtship train --json` prints.

    Attributes:
        checkpoint: The path of the checkpoint.
        data: The path of the training and validation split, as a dataset that `convert` accepts.
        hardware: The name of the GPU or CPU that trained the model.
        training_images: The number of training images.
        validation_images: The number of validation images.
        scores: The checkpoint's validation metrics, in percent, by name.
        folds: Each fold's validation metrics, or an empty list without cross-validation. The checkpoint is the first
            fold's model.
        hyperparameters: The hyperparameters that were used. After a search, they are the best trial's.
    """

    checkpoint: str
    data: str
    hardware: str
    training_images: int
    validation_images: int
    scores: ValidationScores
    folds: list[ValidationScores]
    hyperparameters: dict[str, float]

    def compute_fold_statistics(self, metric: str) -> tuple[float, float]:
        """Summarize a metric over the cross-validation folds.

        Args:
            metric: A key of `scores`.

        Returns:
            The mean and the sample standard deviation.

        Raises:
            statistics.StatisticsError: If the run did not use cross-validation.
        """
        values = [scores[metric] for scores in self.folds]
        return statistics.mean(values), statistics.stdev(values)

    def format_convert_command(self) -> str:
        """Format the shell command that converts the checkpoint to a bundle.

        Returns:
            A `trtship convert` command that calibrates on the training images and evaluates on the validation images.
        """
        bundle_path = str(Path(self.checkpoint).with_suffix(".bundle"))
        return shlex.join(
            ["trtship", "convert", self.checkpoint, "-o", bundle_path, "--calibration", self.data, "--data", self.data]
        )


def train(architecture: str, dataset: StrPath, output: StrPath, **options: Any) -> TrainingResult:
    """Train a reference architecture on a labelled dataset, and write a checkpoint that `convert` accepts.

    The state of the run is saved in the directory `<output>.run`. Repeating the call resumes an interrupted run.

    Args:
        architecture: The architecture's name, such as "se-resnet50", "swin-yolov5" or "yolov5n".
        dataset: A directory with one subdirectory per class for a classifier, or a Pascal VOC, YOLO or COCO dataset
            for a detector.
        output: The path of the safetensors checkpoint to write.
        **options: Any of these keys.
            `epochs`: the number of epochs; 80 for a classifier and 100 for a detector by default.
            `size`: the input's width and height; 224 for a classifier and 320 for a detector by default.
            `batch`: the maximum batch size; 32 for a classifier and 16 for a detector by default.
            `optimizer`: "adam" (the default) or "sgd".
            `weights`: the path of a checkpoint to start from, instead of the ImageNet weights.
            `pretrained`: False to start from random weights.
            `hyperparameters`: a mapping from hyperparameter names to values that override the defaults.
            `folds`: the number of cross-validation folds.
            `evolve`: the number of hyperparameter search trials.
            `seed`: the seed for weight initialization, shuffling and augmentation. It does not affect the split.
            `device`: "auto" (the default), "cpu", "cuda" or "cuda:N".
            `overwrite`: True to replace an existing checkpoint, or a run with different settings.

    Returns:
        The paths of the checkpoint and the split, and the validation scores.

    Raises:
        OptionError: If an argument is invalid.
        DatasetError: If the dataset cannot be read, or has too few labelled images.
        ExportError: If `weights` cannot be read, or does not match the architecture.
        TrainingError: If the pretrained weights cannot be downloaded, training diverges or runs out of GPU memory,
            or `output` conflicts with an existing checkpoint or run.
    """
    train_options, checkpoint_path, dataset_path = TrainOptions(**options), Path(output), Path(dataset)
    _validate_checkpoint_path(checkpoint_path, dataset_path)
    architecture_name = architecture.lower().replace("_", "-")
    config, split = _prepare_run(architecture_name, dataset_path, train_options)
    first_fold, settings = split.folds[0], _collect_settings(config, train_options, split)
    hardware = torch.cuda.get_device_name(config.device) if config.device.type == "cuda" else describe_cpu()
    image_counts = len(first_fold.training.images), len(first_fold.validation.images)
    with (
        open_run_directory(checkpoint_path, settings, train_options.overwrite) as run_directory,
        _translate_out_of_memory(config.batch_size),
    ):
        weights_source = config.initial_weights.source if config.initial_weights else "random weights"
        log.info("Training %s from %s, on %s", architecture_name, weights_source, hardware)
        log.info("%d training images and %d validation images. The logs are in %s", *image_counts, run_directory)
        if train_options.pretrained and not config.initial_weights:
            log.warning(
                "On a small dataset, a COCO checkpoint gives much higher accuracy. Add: --weights %s.pt",
                architecture_name,
            )
        write_fold(first_fold, split.labels, run_directory / "data")
        fold_directories = [run_directory / f"fold{index + 1}" for index in range(len(split.folds))]
        if train_options.evolve:
            config, fold_directories[0] = search_hyperparameters(
                config, first_fold, run_directory, train_options.evolve, set(train_options.hyperparameters)
            )
        fold_scores = []
        for fold_number, (fold, fold_directory) in enumerate(zip(split.folds, fold_directories, strict=True), start=1):
            if train_options.folds:
                log.info("Fold %d of %d", fold_number, train_options.folds)
            fold_scores.append(train_fold(config, fold, fold_directory))
        with open_atomic(checkpoint_path) as output_file, (fold_directories[0] / MODEL_FILE).open("rb") as model_file:
            shutil.copyfileobj(model_file, output_file)
    return TrainingResult(
        str(checkpoint_path),
        str(run_directory / "data"),
        hardware,
        *image_counts,
        scores=fold_scores[0],
        folds=fold_scores if train_options.folds else [],
        hyperparameters=config.hyperparameters.to_dict(first_fold.training.task),
    )


def _validate_checkpoint_path(checkpoint_path: Path, dataset_path: Path) -> None:
    if checkpoint_path.is_dir():
        raise OptionError(
            f"The output {checkpoint_path} is a directory.", remedy="Pass a file path, such as -o model.safetensors."
        )
    if checkpoint_path.resolve().is_relative_to(dataset_path.resolve()):
        raise OptionError(
            f"The output {checkpoint_path} is inside {dataset_path}, so its run would be read as part of the dataset.",
            remedy="Pass a path outside the dataset with -o.",
        )


def _prepare_run(
    architecture_name: str, dataset_path: Path, options: TrainOptions
) -> tuple[TrainingConfig, DatasetSplit]:
    """Resolve the defaults, read the initial weights and split the dataset, without writing any output."""
    architecture = get_architecture(architecture_name)
    task, training_task = architecture.task, get_training_task(architecture.task)
    input_spec, device = architecture.create_input_spec(options.size), _resolve_torch_device(options.device)
    optimizer = parse_choice(Optimizer, options.optimizer)
    defaults = _create_default_hyperparameters(architecture_name, task, optimizer)
    hyperparameters = defaults.with_overrides(options.hyperparameters, task)
    weights_path = None if options.weights is None else Path(options.weights)
    initial_weights = resolve_initial_weights(architecture_name, weights_path) if options.pretrained else None
    split = split_dataset(dataset_path, task, options.folds)
    metadata = CheckpointMetadata(architecture_name, split.labels, input_spec)
    build_model(metadata, initial_weights, options.seed)  # rejects mismatched weights before a run is overwritten
    epoch_count = options.epochs or training_task.default_epoch_count
    batch_size = options.batch or training_task.default_batch_size
    config = TrainingConfig(
        metadata, hyperparameters, optimizer, epoch_count, batch_size, options.seed, initial_weights, device
    )
    return config, split


def _create_default_hyperparameters(architecture_name: str, task: Task, optimizer: Optimizer) -> Hyperparameters:
    defaults = get_training_task(task).create_default_hyperparameters(architecture_name)
    if optimizer == Optimizer.SGD:
        return replace(defaults, learning_rate=defaults.learning_rate * _SGD_LEARNING_RATE_FACTOR)
    return defaults


def _resolve_torch_device(device: str) -> torch.device:
    request, gpu_count = parse_single_device(device), torch.cuda.device_count()
    if request.kind == DeviceKind.CPU or (request.kind == DeviceKind.AUTO and not gpu_count):
        return torch.device("cpu")
    if request.gpus[0] >= gpu_count:
        available_devices = ["auto", "cpu", *(f"cuda:{index}" for index in range(gpu_count))]
        raise OptionError(
            f"device {device!r} is not available to PyTorch.", remedy=f"Use one of: {', '.join(available_devices)}."
        )
    return torch.device("cuda", request.gpus[0])


def _collect_settings(config: TrainingConfig, options: TrainOptions, split: DatasetSplit) -> dict[str, object]:
    """Return the settings that must be unchanged for a run to resume. The keys are stored in `settings.json`.

    The number of trials is omitted, so that a search can be extended.
    """
    if options.weights:
        weights_id = compute_sha256(Path(options.weights).read_bytes())[:12]
    else:
        weights_id = "ImageNet" if config.initial_weights else "random"
    return {
        "architecture": config.metadata.architecture,
        "dataset": split.digest[:12],
        "weights": weights_id,
        "size": config.metadata.preprocessing.size,
        "optimizer": config.optimizer,
        "epochs": config.epoch_count,
        "batch": config.batch_size,
        "seed": config.seed,
        "folds": options.folds,
        "evolve": sorted(options.hyperparameters) if options.evolve else None,
        **asdict(config.hyperparameters),
    }


@contextmanager
def _translate_out_of_memory(batch_size: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise TrainingError(
            f"Out of GPU memory with a batch size of {batch_size}.",
            remedy=f"Add: --batch {batch_size // 2} --overwrite",
        ) from None

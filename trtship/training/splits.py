"""Splits a dataset into training and validation images."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trtship.bundle import Task
from trtship.bundle.atomic import create_staging_directory, replace_directory
from trtship.bundle.store import compute_sha256
from trtship.errors import DatasetError, ImageError
from trtship.evaluation.dataset_loading import read_task_dataset
from trtship.evaluation.datasets import Dataset, Split
from trtship.evaluation.datasets.classes import get_class_names, map_to_model_labels
from trtship.evaluation.fingerprints import Fingerprint, compute_fingerprints
from trtship.training.duplicates import group_near_duplicates
from trtship.training.tasks import get_training_task
from trtship.types import BoolArray, IndexArray

log = logging.getLogger(__name__)

_DEFAULT_PARTITION_COUNT = 5  # validating on one partition gives an 80/20 split
_MAX_REPORTED_COUNT = 5


@dataclass(frozen=True)
class Fold:
    training: Dataset
    validation: Dataset


@dataclass(frozen=True)
class DatasetSplit:
    labels: tuple[str, ...]
    folds: list[Fold]
    digest: str  # a SHA-256 of every image's content, ground truth and partition


def split_dataset(path: Path, task: Task, fold_count: int | None) -> DatasetSplit:
    """Use the dataset's predefined split, or else split it 80/20. `fold_count` cross-validates over all its images.

    A generated split depends only on the images' content and labels, so that runs with different seeds or
    architectures are comparable. Raises DatasetError if there are too few usable images.
    """
    dataset, labels, held_out_paths = _read_all_splits(path, task)
    fingerprints = _fingerprint_valid_images(dataset.images)
    dataset = dataset.exclude_images(set(dataset.images) - fingerprints.keys())
    if not fingerprints:
        raise DatasetError(f"None of the images in {path} can be decoded.", remedy="Pass another dataset.")
    group_ids = group_near_duplicates([fingerprints[image_path] for image_path in dataset.images])
    hashes = [fingerprints[image_path].sha256 for image_path in dataset.images]
    # Fold k validates on partition k, and trains on the others.
    if held_out_paths and not fold_count:
        partitions = np.array([image_path not in held_out_paths for image_path in dataset.images], int)
        if leaked_count := int(np.isin(group_ids[partitions == 0], group_ids[partitions == 1]).sum()):
            log.warning(
                "%d validation images have near-duplicates in the training set, so the score will be optimistic",
                leaked_count,
            )
    else:
        partitions = _assign_partitions(dataset, group_ids, hashes, fold_count or _DEFAULT_PARTITION_COUNT)
    folds = [
        Fold(_select_images(dataset, partitions != fold_index), _select_images(dataset, partitions == fold_index))
        for fold_index in range(fold_count or 1)
    ]
    for fold in folds:
        _validate_fold(fold, labels, path)
    records = sorted(
        (sha256, partition, [labels[class_id] for class_id in ground_truth.class_id], ground_truth.xyxy.tolist())
        for sha256, ground_truth, partition in zip(hashes, dataset.ground_truths, partitions.tolist(), strict=True)
    )
    return DatasetSplit(labels, folds, compute_sha256(json.dumps(records).encode()))


def _read_all_splits(path: Path, task: Task) -> tuple[Dataset, tuple[str, ...], set[Path]]:
    """Return all images as one dataset, the labels, and the validation images of the predefined split, if any."""
    training, held_out = (read_task_dataset(path, task, split) for split in (Split.TRAINING, Split.HELD_OUT))
    labels, min_class_count = get_class_names(training), get_training_task(task).min_class_count
    if 0 < len(labels) < min_class_count:  # `map_to_model_labels` reports a dataset with no labels
        raise DatasetError(
            f"The {task} task needs at least {min_class_count} classes, but {path} has only {list(labels)}.",
            remedy="Add images of another class.",
        )
    training, held_out_paths = map_to_model_labels(training, labels, path), set(held_out.images)
    training_only = training.exclude_images(held_out_paths)
    if not training_only.images or not held_out_paths:
        return training, labels, set()
    held_out = map_to_model_labels(
        held_out, labels, path, remedy="Rename them as in the training images, or remove them."
    )
    combined = replace(
        training_only,
        images=training_only.images + held_out.images,
        ground_truths=training_only.ground_truths + held_out.ground_truths,
    )
    return combined, labels, held_out_paths


def _fingerprint_valid_images(paths: Sequence[Path]) -> dict[Path, Fingerprint]:
    """Return the fingerprints of the images that can be decoded, and log a warning for the others."""
    outcomes = dict(zip(paths, compute_fingerprints(paths, "Reading the images"), strict=True))
    failures = [(path, outcome) for path, outcome in outcomes.items() if isinstance(outcome, ImageError)]
    for path, error in failures[:_MAX_REPORTED_COUNT]:
        log.warning("Skipped %s: %s", path, error)
    if len(failures) > _MAX_REPORTED_COUNT:
        log.warning("Skipped %d more files that cannot be decoded", len(failures) - _MAX_REPORTED_COUNT)
    return {path: outcome for path, outcome in outcomes.items() if isinstance(outcome, Fingerprint)}


def _assign_partitions(dataset: Dataset, group_ids: IndexArray, hashes: list[str], partition_count: int) -> IndexArray:
    """Return each image's partition index, by greedy stratification that never splits a group of near-duplicates.

    Groups are assigned largest first, each to the partition with the fewest images of the group's rarest class.
    """
    image_classes = [set(ground_truth.class_id.tolist()) or {-1} for ground_truth in dataset.ground_truths]
    class_counts = Counter(class_id for class_ids in image_classes for class_id in class_ids)
    groups: dict[int, list[int]] = {}
    for image_index in np.argsort(hashes).tolist():
        groups.setdefault(group_ids[image_index], []).append(image_index)
    partitions, partition_sizes = np.zeros(len(group_ids), np.intp), np.zeros(partition_count)
    partition_class_counts = {class_id: np.zeros(partition_count) for class_id in class_counts}
    for group in sorted(groups.values(), key=len, reverse=True):
        group_classes = [class_id for image_index in group for class_id in image_classes[image_index]]
        rarest_class = min(group_classes, key=lambda class_id: (class_counts[class_id], class_id))
        # Ties go to the last partition, so that the first fold trains on the largest groups and the rarest classes.
        sort_keys = (-np.arange(partition_count), partition_sizes, partition_class_counts[rarest_class])
        partitions[group] = partition = np.lexsort(sort_keys)[0]
        partition_sizes[partition] += len(group)
        for class_id in group_classes:
            partition_class_counts[class_id][partition] += 1
    return partitions


def _select_images(dataset: Dataset, mask: BoolArray) -> Dataset:
    return dataset.exclude_images({path for path, selected in zip(dataset.images, mask, strict=True) if not selected})


def _collect_class_ids(dataset: Dataset) -> set[int]:
    return {class_id for ground_truth in dataset.ground_truths for class_id in ground_truth.class_id.tolist()}


def _validate_fold(fold: Fold, labels: tuple[str, ...], path: Path) -> None:
    training_class_ids = _collect_class_ids(fold.training)
    if len(fold.training.images) < 2 or not training_class_ids or not _collect_class_ids(fold.validation):
        raise DatasetError(
            f"{path} has too few distinct labelled images for both a training and a validation set.",
            remedy="Add images, lower --folds, or split the dataset into train and val directories.",
        )
    if missing_labels := [repr(label) for class_id, label in enumerate(labels) if class_id not in training_class_ids]:
        log.warning("The training set has no images of %s", ", ".join(missing_labels[:_MAX_REPORTED_COUNT]))


def write_fold(fold: Fold, labels: tuple[str, ...], output_directory: Path) -> None:
    """Write `fold` as a dataset of symbolic links, so that `convert` can calibrate on `train` and evaluate on `val`."""
    with create_staging_directory(output_directory) as staging_directory:
        for name, dataset in (("train", fold.training), ("val", fold.validation)):
            get_training_task(dataset.task).write_dataset(dataset, labels, staging_directory / name)
        replace_directory(staging_directory, output_directory)

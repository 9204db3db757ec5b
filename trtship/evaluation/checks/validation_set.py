"""The validation set of an accuracy check, which excludes the calibration images and their near-duplicates."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtship.bundle.calibration_record import CalibrationRecord
from trtship.errors import DatasetError, ImageError, format_truncated_list
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.fingerprints import PerceptualHashIndex, compute_fingerprints

log = logging.getLogger(__name__)

MIN_VALIDATION_IMAGES = 16
_MAX_ESTIMATE_IMAGES = 96  # sampled from a labelled dataset for the label-free estimate
_TARGET_SEARCH_IMAGES = 1000  # the approximate size of the search split of a large dataset


@dataclass(frozen=True)
class ValidationSet:
    images: Sequence[Path]  # the inputs of the label-free estimate
    dataset: Dataset | None = None
    excluded_duplicates: Sequence[Path] = ()  # images that were removed because they duplicate a calibration image
    reference_only_images: Sequence[Path] = ()  # run in FP32 only, for a larger sample of its score distribution
    is_held_out: bool = True  # False if `images` are the calibration images themselves


def create_validation_set(source: Dataset | Sequence[Path], record: CalibrationRecord | None) -> ValidationSet:
    """Build a validation set from a labelled dataset or from image paths, without the images in `record`.

    Raises DatasetError if an image cannot be decoded, or if no image remains.
    """
    if isinstance(source, Dataset):
        duplicates = _find_calibration_duplicates(source.images, record)
        return _create_labelled_set(source.exclude_images(set(duplicates)), duplicates)
    duplicates = _find_calibration_duplicates(source, record)
    return ValidationSet([path for path in source if path not in duplicates], None, duplicates)


def split_validation_set(validation_set: ValidationSet) -> tuple[Dataset, ValidationSet]:
    """Split a labelled validation set into a dataset for the layer search, and a validation set of the remainder."""
    dataset = validation_set.dataset
    assert dataset
    search_images = set(dataset.images[:: max(2, len(dataset.images) // _TARGET_SEARCH_IMAGES)])
    search_dataset = dataset.exclude_images(set(dataset.images) - search_images)
    remainder = _create_labelled_set(dataset.exclude_images(search_images), validation_set.excluded_duplicates)
    return search_dataset, remainder


def _create_labelled_set(dataset: Dataset, excluded_duplicates: Sequence[Path]) -> ValidationSet:
    stride = math.ceil(len(dataset.images) / _MAX_ESTIMATE_IMAGES)
    return ValidationSet(dataset.images[::stride], dataset, excluded_duplicates)


def _find_calibration_duplicates(image_paths: Sequence[Path], record: CalibrationRecord | None) -> list[Path]:
    """Match by SHA-256 and by perceptual hash. A record from release 0.1 has no perceptual hashes."""
    checksums = {*record.images.values(), *record.search_image_hashes} if record else set()
    phash_index = PerceptualHashIndex(record.perceptual_hashes if record else ())
    duplicates = []
    fingerprints = compute_fingerprints(image_paths, "Checking for overlap")
    for path, fingerprint in zip(image_paths, fingerprints, strict=True):
        if isinstance(fingerprint, ImageError):
            raise DatasetError(f"Cannot decode the validation image {path}. {fingerprint}")
        if fingerprint.sha256 in checksums or fingerprint.phash in phash_index:
            duplicates.append(path)
    if len(duplicates) == len(image_paths):
        raise DatasetError(
            f"All {len(image_paths)} validation images overlap with the calibration set.",
            remedy="Pass images that were not used for calibration.",
        )
    if duplicates:
        log.warning(
            "%d of the %d validation images overlap with the calibration set, and are excluded: %s",
            len(duplicates),
            len(image_paths),
            format_truncated_list(duplicates),
        )
    return duplicates

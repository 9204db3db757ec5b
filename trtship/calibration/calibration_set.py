"""Sampling the calibration images, and the held-out images that validate the result."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtship.batch.directories import list_images
from trtship.bundle.calibration_record import CalibrationRecord
from trtship.bundle.store import compute_sha256
from trtship.calibration.options import DEFAULT_IMAGE_COUNT, MAX_IMAGE_COUNT
from trtship.errors import CalibrationError, DatasetError, ImageError, OptionError
from trtship.evaluation.checks.validation_set import MIN_VALIDATION_IMAGES
from trtship.evaluation.datasets import read_box_dataset
from trtship.evaluation.datasets.files import Split, find_split_directory
from trtship.evaluation.fingerprints import Fingerprint, PerceptualHashIndex, compute_fingerprints

log = logging.getLogger(__name__)

_MAX_UNLABELLED_IMAGES = 512
_MAX_HELD_OUT_IMAGES = 64
_FILES_PER_SAMPLE = 2  # files read per requested image in one batch, so that stratified sampling has a surplus
_MAX_FILES_PER_SAMPLE = 16  # the limit over all batches, reached when nearly all files are duplicates or invalid
_BRIGHTNESS_STRATA = 4
_MAX_INVALID_FILE_WARNINGS = 5
_DUPLICATE_REASON = "duplicate"


@dataclass(frozen=True)
class CalibrationSet:
    """The sampled images. Their order depends only on `seed` and the files' content."""

    directory: Path
    seed: int
    images: list[Fingerprint]
    held_out_images: list[Fingerprint]  # for validation; used by neither calibration nor the layer search
    skip_reasons: dict[Path, str]  # for each skipped file, "duplicate" or the `kind` of its ImageError

    def to_record(self, method: str) -> CalibrationRecord:
        """Return a record of the images, without any graphs."""
        return CalibrationRecord(
            method,
            seed=self.seed,
            images={self._get_relative_name(image.path): image.sha256 for image in self.images},
            perceptual_hashes=tuple(image.phash for image in self.images),
            held_out={self._get_relative_name(image.path): image.sha256 for image in self.held_out_images},
            skipped={self._get_relative_name(path): reason for path, reason in sorted(self.skip_reasons.items())},
        )

    def _get_relative_name(self, path: Path) -> str:
        return str(path.relative_to(self.directory) if path.is_relative_to(self.directory) else path.name)


def sample_calibration_set(
    source: Path, count: int = DEFAULT_IMAGE_COUNT, seed: int = 0, validation_paths: Collection[Path] = ()
) -> CalibrationSet:
    """Sample up to `count` distinct images from a directory or a dataset, stratified by class and appearance.

    `validation_paths` are the labelled images of the accuracy check. They are excluded if `source` has enough other
    images; otherwise `count` is reduced so that at least half of them stay unused. If there are none, some images of
    `source` are held out instead.

    Raises OptionError if `count` is out of range, and CalibrationError if no file is a valid image.
    """
    if not 1 <= count <= MAX_IMAGE_COUNT:
        raise OptionError(
            f"--count must be from 1 to {MAX_IMAGE_COUNT}, got {count}.", remedy=f"Pass --count {DEFAULT_IMAGE_COUNT}."
        )
    image_classes = _read_image_classes(source)
    reserved_paths = {path.resolve() for path in validation_paths}
    unreserved_classes = {
        path: image_class
        for path, image_class in image_classes.items()
        if not reserved_paths or path.resolve() not in reserved_paths
    }
    if len(unreserved_classes) >= min(len(image_classes), 2 * MIN_VALIDATION_IMAGES):
        image_classes = unreserved_classes
    else:
        count = min(count, max(1, len(image_classes) - len(reserved_paths) // 2))

    candidates, skip_reasons = _collect_distinct_images(image_classes, count + _MAX_HELD_OUT_IMAGES, seed)
    if not candidates:
        raise CalibrationError(
            f"None of the {len(image_classes)} files in {source} is a valid image.",
            remedy="Pass a directory that contains images, such as JPEG or PNG files.",
        )
    held_out_images = []
    if not validation_paths and len(candidates) >= 2 * MIN_VALIDATION_IMAGES:
        held_out_count = max(len(candidates) - count, len(candidates) // 4, MIN_VALIDATION_IMAGES)
        held_out_images = _sample_stratified(candidates, image_classes, min(held_out_count, _MAX_HELD_OUT_IMAGES), seed)
    remaining_images = [image for image in candidates if image not in held_out_images]
    images = _sample_stratified(remaining_images, image_classes, count, seed)
    return CalibrationSet(source if source.is_dir() else source.parent, seed, images, held_out_images, skip_reasons)


def sample_validation_images(directory: Path) -> list[Path]:
    """Sample up to 576 distinct images from `directory`, for an accuracy check without labels."""
    sample = sample_calibration_set(directory, _MAX_UNLABELLED_IMAGES)
    return [image.path for image in (*sample.images, *sample.held_out_images)]


def _read_image_classes(source: Path) -> dict[Path, Hashable]:
    """Map each image to its class: that of its rarest box in a detection dataset, otherwise its parent directory."""
    try:
        dataset = read_box_dataset(source, Split.TRAINING)
    except DatasetError as error:
        if source.is_file():
            raise
        log.debug("Sampling the calibration images without box annotations: %s", error)
        dataset = None
    if dataset is None or not dataset.images:
        return {path: path.parent for path in list_images(find_split_directory(source, Split.TRAINING))}
    box_classes = [ground_truth.class_id.tolist() for ground_truth in dataset.ground_truths]
    box_counts = Counter(itertools.chain.from_iterable(box_classes))
    # Calibration needs no labels, so unannotated images in the same directories are included, with the class None.
    image_classes: dict[Path, Hashable] = dict.fromkeys(
        [] if source.is_file() else _list_sibling_images(dataset.images)
    )
    return image_classes | {
        path: min(class_ids, key=box_counts.__getitem__, default=None)
        for path, class_ids in zip(dataset.images, box_classes, strict=True)
    }


def _list_sibling_images(paths: list[Path]) -> list[Path]:
    return [image for directory in sorted({path.parent for path in paths}) for image in list_images(directory)]


def _compute_shuffle_key(seed: int, value: object) -> str:
    return compute_sha256(f"{seed} {value}".encode())


def _collect_distinct_images(
    image_classes: Mapping[Path, Hashable], requested_count: int, seed: int
) -> tuple[list[Fingerprint], dict[Path, str]]:
    """Read files in batches, round-robin over the classes, until at least `requested_count` images are distinct.

    Returns the distinct images, and the reason that each other file was skipped.
    """
    # File sizes are the shuffle key: they need no read, and do not change when a file is renamed.
    paths = sorted(
        image_classes, key=lambda path: _compute_shuffle_key(seed, path.stat().st_size if path.exists() else 0)
    )
    class_groups = _group_by_class(paths, [image_classes[path] for path in paths])
    interleaved_paths = itertools.chain.from_iterable(itertools.zip_longest(*class_groups))
    paths = [path for path in interleaved_paths if path][: _MAX_FILES_PER_SAMPLE * requested_count]

    images: list[Fingerprint] = []
    hash_index, skip_reasons, invalid_count = PerceptualHashIndex(), {}, 0
    for batch_paths in itertools.batched(paths, _FILES_PER_SAMPLE * requested_count):
        valid_images = []
        for path, outcome in zip(batch_paths, compute_fingerprints(batch_paths, "Reading images"), strict=True):
            if isinstance(outcome, ImageError):
                skip_reasons[path] = outcome.kind
                invalid_count += 1
                if invalid_count <= _MAX_INVALID_FILE_WARNINGS:
                    log.warning("Skipped %s: %s", path, outcome)
            else:
                valid_images.append(outcome)
        for image in sorted(valid_images, key=lambda image: _compute_shuffle_key(seed, image.sha256)):
            if image.phash in hash_index:
                skip_reasons[image.path] = _DUPLICATE_REASON
            else:
                hash_index.add(image.phash)
                images.append(image)
        if len(images) >= requested_count:
            break
    if len(skip_reasons) > min(invalid_count, _MAX_INVALID_FILE_WARNINGS):
        log.info(
            "Skipped %d invalid files and %d near-duplicates; calibration.json lists them",
            invalid_count,
            len(skip_reasons) - invalid_count,
        )
    return images, skip_reasons


def _sample_stratified(
    images: list[Fingerprint], image_classes: Mapping[Path, Hashable], count: int, seed: int
) -> list[Fingerprint]:
    """Sample `count` images, divided equally among the classes as far as their sizes allow.

    Each class is sorted by brightness quartile and then by sharpness, and sampled at equal intervals.
    """
    groups = _group_by_class(images, [image_classes[image.path] for image in images])
    round_robin = sorted((rank, group_index) for group_index, group in enumerate(groups) for rank in range(len(group)))
    samples = []
    for group_index, quota in Counter(group_index for _, group_index in round_robin[:count]).items():
        group = sorted(groups[group_index], key=lambda image: image.brightness)
        keys = [(rank * _BRIGHTNESS_STRATA // len(group), image.sharpness) for rank, image in enumerate(group)]
        order = sorted(range(len(group)), key=keys.__getitem__)
        samples += [group[order[index]] for index in ((np.arange(quota) + 0.5) * len(group) / quota).astype(int)]
    return sorted(samples, key=lambda image: _compute_shuffle_key(seed, image.sha256))


def _group_by_class[Item](items: Iterable[Item], item_classes: Iterable[Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item, item_class in zip(items, item_classes, strict=True):
        groups[item_class].append(item)
    return list(groups.values())

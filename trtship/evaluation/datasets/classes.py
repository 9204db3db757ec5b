"""Maps a dataset's class ids to a model's: by name if the dataset has class names, and otherwise by index."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtship.errors import DatasetError, format_truncated_list
from trtship.evaluation.datasets.labelled import Dataset

log = logging.getLogger(__name__)


def get_class_names(dataset: Dataset) -> tuple[str, ...]:
    """Return the labels for a model trained on `dataset`. Names that differ only in case or separators are merged."""
    if dataset.class_names is None:
        max_class_id = max((truth.class_id.max(initial=0) for truth in dataset.ground_truths), default=0)
        return tuple(map(str, range(max_class_id + 1)))
    unique_names: dict[str, str] = {}
    for _, name in sorted(dataset.class_names.items()):
        unique_names.setdefault(_normalize_name(name), name)
    return tuple(unique_names.values())


def map_to_model_labels(
    dataset: Dataset,
    labels: Sequence[str],
    dataset_path: Path,
    synsets: Sequence[str] = (),
    remedy: str = "Rename the dataset's classes, or convert the model with --labels.",
) -> Dataset:
    """Return `dataset` with class ids that index `labels`.

    Raises DatasetError if it has no annotations, if a class is ambiguous, or, with `remedy`, if a name is unknown.
    """
    used_ids = sorted({class_id for truth in dataset.ground_truths for class_id in truth.class_id.tolist()})
    if not used_ids:
        raise DatasetError(
            f"{dataset_path} contains no annotations.",
            remedy="Check that each annotation file has the same stem as its image.",
        )
    model_ids = np.arange(used_ids[-1] + 1)
    has_unnamed_labels = list(labels) == list(map(str, range(len(labels))))
    if dataset.class_names is not None:
        used_names = [dataset.class_names[class_id] for class_id in used_ids]
        if dataset.has_class_directories and has_unnamed_labels:
            used_names = _resolve_numbered_directories(used_names, len(labels), dataset_path)
        ids_by_name = _match_class_names(used_names, labels, synsets, dataset_path, remedy)
        model_ids[used_ids] = [ids_by_name[name] for name in used_names]
    elif used_ids[-1] >= len(labels):
        raise DatasetError(
            f"{dataset_path} uses class id {used_ids[-1]}, but the model's class ids are 0 to {len(labels) - 1}.",
            remedy="Add a classes.txt with the dataset's class names, one per line.",
        )
    elif not has_unnamed_labels:
        log.warning(
            "%s has no class names, so its class ids are assumed to be the model's. Add classes.txt to match by name.",
            dataset_path,
        )
    ground_truths = [replace(truth, class_id=model_ids[truth.class_id]) for truth in dataset.ground_truths]
    return replace(dataset, ground_truths=ground_truths, class_names=dict(enumerate(labels)))


def _resolve_numbered_directories(names: list[str], class_count: int, dataset_path: Path) -> list[str]:
    """Return the directory names without leading zeros, for a model whose labels are its class indices.

    Raises DatasetError if a directory's number differs from its index in ImageFolder, which sorts names as text.
    """
    if not all(name.isdecimal() for name in names):
        return names
    if max(map(int, names)) >= class_count:
        raise DatasetError(
            f"{dataset_path} has a class directory {max(names, key=int)}, but the model has no class names; expected "
            f"class indices from 0 to {class_count - 1}.",
            remedy="Convert the model with --labels that lists the directory names in the order of its outputs. "
            "torchvision's ImageFolder sorts them as text: 1, 10, 11, 2.",
        )
    digit_count = len(str(class_count - 1))
    text_order = sorted(map(str, range(class_count)))
    is_padded = {len(name) for name in names} == {len(names[0])} and any(name != str(int(name)) for name in names)
    if not is_padded and (name := next((name for name in names if text_order[int(name)] != name), None)):
        raise DatasetError(
            f"{dataset_path} has numbered class directories, and the model has no class names, so their order is "
            f"ambiguous: directory {name} is class {int(name)} in numeric order, but class "
            f"{text_order.index(str(int(name)))} in torchvision's ImageFolder, which sorts names as text.",
            remedy="If the model was trained with ImageFolder, convert it with --labels in that order "
            f"({format_truncated_list(text_order, 4)}). If the numbers are the class indices, pad the directory "
            f"names with zeros to one length, as in {2:0{digit_count}}.",
        )
    return [str(int(name)) for name in names]


def _match_class_names(
    names: Iterable[str], labels: Sequence[str], synsets: Sequence[str], dataset_path: Path, remedy: str
) -> dict[str, int]:
    """Return the model's class id for each name: a WordNet id, a label, or one of its comma-separated synonyms."""
    ids_by_label: dict[str, set[int]] = defaultdict(set)
    ids_by_synonym: dict[str, set[int]] = defaultdict(set)
    for class_id, label in (*enumerate(labels), *enumerate(synsets)):
        ids_by_label[_normalize_name(label)].add(class_id)
        for synonym in label.split(","):
            ids_by_synonym[_normalize_name(synonym)].add(class_id)
    matches = {name: ids_by_label[_normalize_name(name)] or ids_by_synonym[_normalize_name(name)] for name in names}
    if unknown_names := [name for name, class_ids in matches.items() if not class_ids]:
        raise DatasetError(
            f"{dataset_path} has classes that are not among the model's labels: {_format_names(unknown_names)}. "
            f"The model's labels are {_format_names(labels)}.",
            remedy=remedy,
        )
    if ambiguous_names := [name for name, class_ids in matches.items() if len(class_ids) > 1]:
        raise DatasetError(
            f"{dataset_path} has classes that match more than one model label: {_format_names(ambiguous_names)}.",
            remedy="Rename each to the full label or to its WordNet id.",
        )
    return {name: min(class_ids) for name, class_ids in matches.items()}


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def _format_names(names: Iterable[str]) -> str:
    return format_truncated_list(map(repr, names), 5)

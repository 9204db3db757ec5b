"""Reads a detection dataset in YOLO's text format, with or without a data.yaml."""

import logging
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import yaml

from trtship.batch.directories import has_image_suffix, walk_images
from trtship.errors import DatasetError, summarize_exception
from trtship.evaluation.datasets.files import Split, find_entry, find_split_directory, list_entries
from trtship.evaluation.datasets.labelled import Box, Dataset
from trtship.evaluation.datasets.parsing import AnnotationErrors, parse_number, read_lines, read_text
from trtship.evaluation.datasets.yolo_polygons import check_polygon_rows
from trtship.runtime.imaging.images import read_oriented_size

log = logging.getLogger(__name__)

_YAML_SUFFIXES = (".yaml", ".yml")
_CLASS_LIST_FILENAMES = ("classes.txt", "obj.names", "classes.names", "names.txt", "labels.txt", "_darknet.labels")
# How far a normalized coordinate may be outside [0, 1]. Annotation tools round, and let a box cross the image border.
_COORDINATE_TOLERANCE = 0.1
_MAX_CLASS_COUNT = 1 << 20


class _LabelFileIndex:
    """Finds an image's label file by its case-folded stem: in the parallel `labels` directory, or next to the image."""

    def __init__(self) -> None:
        self._get_label_files = cache(_list_label_files)

    def find_label_file(self, image: Path) -> Path | None:
        return self._get_label_files(image.parent).get(image.stem.casefold())


def can_read(path: Path, split: Split) -> bool:
    """Return whether `path` is a YAML file, or a directory with a data.yaml or with a label file for any image."""
    if path.is_file():
        return path.suffix.lower() in _YAML_SUFFIXES
    return bool(_find_config_file(path)) or any(map(_LabelFileIndex().find_label_file, _walk_split_images(path, split)))


def read_dataset(path: Path, split: Split) -> Dataset:
    """Read a data.yaml or a dataset directory. An image with a missing or empty label file has no objects."""
    config_path = path if path.is_file() else _find_config_file(path)
    config = _read_config(config_path) if config_path else {}
    split_images = _walk_config_images(config_path, config, split) if config_path else _walk_split_images(path, split)
    images = list(dict.fromkeys(split_images))
    class_names = _find_class_names(config, images[0].parent) if images else None
    label_paths, errors, boxes_by_image = list(map(_LabelFileIndex().find_label_file, images)), AnnotationErrors(), []
    long_rows: dict[str, list[float]] = {}
    for image, label_path in zip(images, label_paths, strict=True):
        boxes = []
        with errors.collect_errors(label_path):
            lines = read_text(label_path).splitlines() if label_path else []
            image_size = read_oriented_size(image) if lines else (0, 0)
            for line_number, line in enumerate(lines, start=1):
                with errors.collect_errors(location := f"{label_path}, line {line_number}"):
                    if fields := _split_fields(line):
                        class_id = _parse_class_id(fields[0], class_names)
                        values = [parse_number(field, "each coordinate") for field in fields[1:]]
                        if len(values) > 5:
                            long_rows[location] = values
                        boxes.append(Box(class_id, _parse_coordinates(values, image_size)))
        boxes_by_image.append((image, list(dict.fromkeys(boxes))))
    if config.get("task") not in ("segment", "obb"):
        check_polygon_rows(long_rows)
    errors.raise_if_any(path)
    if missing_count := label_paths.count(None):
        log.info("%d of the %d images have no label file, and count as background images", missing_count, len(images))
    return Dataset.from_boxes(boxes_by_image, class_names)


def _find_label_directory(image_directory: Path) -> Path | None:
    """Return `labels/X` for a directory `images/X`, or None if the dataset does not have that layout."""
    directory = image_directory.absolute()
    ancestors = (directory, *directory.parents)
    image_root = next((path for path in ancestors if path.name.lower() in ("images", "jpegimages")), None)
    if image_root and (label_root := find_entry(image_root.parent, "labels")):
        return label_root / directory.relative_to(image_root)
    return None


def _list_label_files(image_directory: Path) -> dict[str, Path]:
    """Return the text files by case-folded stem. One in the label directory overrides one next to the images."""
    directories = filter(None, (image_directory, _find_label_directory(image_directory)))
    paths = (path for directory in directories for path in list_entries(directory))
    return {path.stem.casefold(): path for path in paths if path.suffix.lower() == ".txt"}


def _walk_split_images(path: Path, split: Split) -> Iterator[Path]:
    """Supports both layouts: `images/SPLIT` and `SPLIT/images`."""
    root = path if find_entry(path, "images") else find_split_directory(path, split)
    return walk_images(find_split_directory(find_entry(root, "images") or root, split))


def _find_config_file(directory: Path) -> Path | None:
    """Return data.yaml or dataset.yaml, or else the YAML file that contains `names`, unlike a hyperparameter file."""
    yaml_paths = [path for path in list_entries(directory) if path.suffix.lower() in _YAML_SUFFIXES]
    candidates = [path for path in yaml_paths if path.stem.lower() in ("data", "dataset")]
    candidates = candidates or [path for path in yaml_paths if "names" in read_text(path).lower()]
    if len(candidates) > 1:
        raise DatasetError(
            f"{directory} contains more than one dataset YAML file: {candidates[0].name} and {candidates[1].name}.",
            remedy="Pass the path of the file to use.",
        )
    return candidates[0] if candidates else None


def _read_config(config_path: Path) -> dict[str, Any]:
    """Return the non-null settings with lowercase keys, and with `names` as a mapping from class id to name."""
    try:
        # BaseLoader loads every scalar as a string, so a class named `no` or `007` is not converted.
        document = yaml.load(read_text(config_path).expandtabs(2), yaml.BaseLoader)
        if not isinstance(document, dict):
            raise ValueError("the top level is not a mapping")
        config = {key.lower(): value for key, value in document.items() if value not in ("", "null", "~")}
        if "kpt_shape" in config:
            raise ValueError("it sets `kpt_shape`, and keypoint datasets are not supported")
        names = config.get("names", ())
        if isinstance(names, str):
            names = read_lines(config_path.parent / names)
        id_name_pairs = names.items() if isinstance(names, dict) else enumerate(names)
        config["names"] = {int(class_id): name.strip() for class_id, name in id_name_pairs}
    except (yaml.YAMLError, ValueError, AttributeError, OSError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1} is not valid YAML" if mark else summarize_exception(error)
        raise DatasetError(
            f"{config_path} is not a valid YOLO detection data.yaml: {cause}.",
            remedy="Set `names` to the list of class names, and `val` to the path of the images.",
        ) from None
    return config


def _walk_config_images(config_path: Path, config: dict[str, Any], split: Split) -> Iterator[Path]:
    """Yield the images of `split`, or else of `val` or `train`. Each source is a directory or a list of image paths."""
    sources = next((config[key] for key in (*split.value, "val", "train") if key in config), None)
    if sources is None:
        yield from _walk_split_images(config_path.parent, split)
    for source in [sources] if isinstance(sources, str) else sources or ():
        source_path = _resolve_path(str(source), config_path, str(config.get("path", ".")))
        if source_path.is_dir():
            yield from walk_images(source_path)
        else:
            yield from (_resolve_path(line, source_path, ".") for line in read_lines(source_path))


def _resolve_path(recorded_path: str, referrer: Path, base_directory: str) -> Path:
    """Resolve `base_directory/recorded_path`, as written in the file `referrer`, against that file's directory.

    The paths of a dataset that was moved are stale, so the longest suffix of the path that exists is used.
    """
    relative_path = Path(recorded_path.replace("\\", "/"))
    full_path = Path(base_directory.replace("\\", "/"), relative_path)
    # A suffix has at least two components, since `images` alone could belong to any split.
    suffixes = [Path(*full_path.parts[start:]) for start in range(1, len(full_path.parts) - 1)]
    candidates = [full_path, relative_path, *suffixes]
    if has_image_suffix(full_path.name):
        candidates.append(Path(full_path.name))
    for candidate in (*candidates, *(Path(unquote(str(candidate))) for candidate in candidates)):
        if (referrer.parent / candidate).exists():
            return referrer.parent / candidate
    raise DatasetError(
        f"{referrer} refers to {recorded_path!r}, which does not exist in {referrer.parent}.",
        remedy="Correct the path.",
    )


def _find_class_names(config: dict[str, Any], image_directory: Path) -> dict[int, str] | None:
    """Return `names` from data.yaml, or else a class list up to two levels above the labels or the images."""
    if config.get("names"):
        return dict(config["names"])
    for start_directory in filter(None, (_find_label_directory(image_directory), image_directory.absolute())):
        for directory in (start_directory, *start_directory.parents[:2]):
            if (path := find_entry(directory, *_CLASS_LIST_FILENAMES)) and path.is_file():
                return dict(enumerate(read_lines(path)))
    return None


def _split_fields(line: str) -> list[str]:
    """A comma is a delimiter if the line has decimal points or no other delimiter, and otherwise a decimal comma."""
    line = line.partition("#")[0].strip()
    is_comma_delimited = "." in line or not re.search(r"[^,][\s;]", line)
    return re.findall(r"[^\s;,]+" if is_comma_delimited else r"[^\s;]+", line)


def _parse_class_id(field: str, class_names: dict[int, str] | None) -> int:
    class_id = parse_number(field, "the class id")
    if not class_id.is_integer() or not 0 <= class_id < _MAX_CLASS_COUNT:
        raise ValueError(f"the class id must be an integer from 0 to {_MAX_CLASS_COUNT - 1}, got {field}.")
    if class_names is not None and int(class_id) not in class_names:
        raise ValueError(
            f"class id {field} is not among the dataset's {len(class_names)} class names. "
            "Add its name to data.yaml or classes.txt."
        )
    return int(class_id)


def _parse_coordinates(values: list[float], image_size: tuple[int, int]) -> tuple[float, float, float, float]:
    """Convert a normalized cxcywh box, or the bounding box of a polygon, to xyxy in pixels, clipped to the image."""
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise ValueError(
            f"expected a class id followed by x, y, width and height or by a polygon, got {len(values) + 1} values."
            + " Remove any confidence, angle, track id or keypoint columns." * (len(values) > 4)
        )
    extreme_value = max(values, key=lambda value: abs(value - 0.5))
    if not -_COORDINATE_TOLERANCE <= extreme_value <= 1 + _COORDINATE_TOLERANCE:
        raise ValueError(
            f"coordinates must be normalized to [0, 1], got {extreme_value:g}. "
            "Divide pixel coordinates by the image's width and height."
        )
    xs, ys = values[::2], values[1::2]
    if len(values) == 4:
        xs, ys = ([centre - extent / 2, centre + extent / 2] for centre, extent in (xs, ys))
    width, height = image_size
    x1, x2 = (min(max(x, 0), 1) * width for x in (min(xs), max(xs)))
    y1, y2 = (min(max(y, 0), 1) * height for y in (min(ys), max(ys)))
    return x1, y1, x2, y2

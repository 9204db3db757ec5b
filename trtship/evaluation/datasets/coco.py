"""Reads a detection dataset in COCO's JSON format."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtship.errors import DatasetError, ImageError
from trtship.evaluation.datasets.coco_images import find_images
from trtship.evaluation.datasets.files import Split, find_entry, find_split_directory, list_entries
from trtship.evaluation.datasets.labelled import Box, Dataset
from trtship.evaluation.datasets.parsing import AnnotationErrors, parse_number, read_text
from trtship.runtime.imaging.images import read_oriented_size

_MAX_SNIFFED_BYTES = 1 << 16  # a larger JSON file is assumed to be COCO without being read
_BORDER_TOLERANCE = 0.1  # how far a box may extend beyond the image, as a fraction of the image's size
_MAX_OUTSIDE_FRACTION = 0.2  # of the boxes. A set has more if its boxes are corners, or belong to larger images.
_MAX_NORMALIZED_COORDINATE = 1.5  # x + width, where x may be the centre


def can_read(path: Path, split: Split) -> bool:
    """Return whether `path` is a JSON file, or a directory with one that may be in COCO's format."""
    return path.suffix.lower() == ".json" if path.is_file() else bool(_find_annotation_files(path, split))


def read_dataset(path: Path, split: Split) -> Dataset:
    """Read the JSON file `path`, or the one in that directory, in its `annotations` or in its directory for `split`."""
    candidates = [path] if path.is_file() else _find_annotation_files(path, split)
    if len(candidates) > 1:
        raise DatasetError(
            f"{path} contains more than one COCO annotation file: {candidates[0].name} and {candidates[1].name}.",
            remedy="Pass the path of the file to use.",
        )
    json_path, errors = candidates[0], AnnotationErrors()
    with _convert_schema_errors(json_path, "the top-level object"):
        document = json.loads(read_text(json_path))
        images, categories, annotations = document["images"], document["categories"], document["annotations"]
        if not (images and annotations):
            raise ValueError(f"{'annotations' if images else 'images'!r} is empty")
    with _convert_schema_errors(json_path, "'images'"):
        filenames = {_normalize_id(image["id"]): image["file_name"].strip().replace("\\", "/") for image in images}
        if len(filenames) != len(images):
            ((duplicate_id, _),) = Counter(_normalize_id(image["id"]) for image in images).most_common(1)
            raise ValueError(f"the id {duplicate_id} is not unique")
    with _convert_schema_errors(json_path, "'categories'"):
        category_names = {_normalize_id(category["id"]): str(category["name"]) for category in categories}
    class_ids = {category_id: class_id for class_id, category_id in enumerate(category_names)}
    boxes_by_image: dict[str, list[Box]] = {image_id: [] for image_id in filenames}
    with _convert_schema_errors(json_path, "'annotations'"):
        for annotation_number, annotation in enumerate(annotations, start=1):
            with errors.collect_errors(f"annotation {annotation_number}"):
                boxes = _resolve_reference(annotation, "image_id", boxes_by_image, "images")
                class_id = _resolve_reference(annotation, "category_id", class_ids, "categories")
                boxes.append(_parse_box(annotation, class_id))
    errors.raise_if_any(json_path)
    image_paths = find_images(json_path, list(filenames.values()))
    outside_count = 0
    for image_path, image, boxes in zip(image_paths, images, boxes_by_image.values(), strict=True):
        with errors.collect_errors(image_path):
            outside_count += sum(_check_coordinates(image_path, image, boxes)) if boxes else 0
    errors.raise_if_any(json_path)
    _check_box_units(json_path, [box for boxes in boxes_by_image.values() for box in boxes], outside_count)
    class_names = dict(enumerate(category_names.values()))
    return Dataset.from_boxes(zip(image_paths, boxes_by_image.values(), strict=True), class_names)


@contextmanager
def _convert_schema_errors(json_path: Path, section: str) -> Iterator[None]:
    """Raise DatasetError for invalid JSON, a missing field or a wrong type in the block, which reads `section`."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"the field {error} is missing" if isinstance(error, KeyError) else str(error).removesuffix(".")
        raise DatasetError(
            f"{json_path} is not valid COCO detection JSON. In {section}: {cause}.",
            remedy="Export the annotations in COCO format again.",
        ) from None


def _normalize_id(value: object) -> str:
    """Map 7, 7.0 and "7" to the same string."""
    return str(value).strip().removesuffix(".0")


def _resolve_reference[Value](
    annotation: dict[str, Any], field: str, values_by_id: Mapping[str, Value], section: str
) -> Value:
    referenced_id = _normalize_id(annotation[field])
    if referenced_id not in values_by_id:
        raise ValueError(f"{field} {annotation[field]!r} is not an id in {section!r}.")
    return values_by_id[referenced_id]


def _parse_box(annotation: dict[str, Any], class_id: int) -> Box:
    values = [parse_number(str(value), "each bbox value") for value in annotation["bbox"]]
    if len(values) != 4 or min(values[2:]) < 0:
        raise ValueError(
            f"bbox must be [x, y, width, height] with a nonnegative size, got {annotation['bbox']} "
            f"for image_id {annotation['image_id']!r}."
        )
    x, y, width, height = values
    is_crowd = _normalize_id(annotation.get("iscrowd")).lower() in ("1", "true")
    return Box(class_id, (x, y, x + width, y + height), crowd=is_crowd)


def _find_annotation_files(root: Path, split: Split) -> list[Path]:
    directories = (root, find_entry(root, "annotations") or root, find_split_directory(root, split))
    json_paths = {
        path for directory in directories for path in list_entries(directory) if path.suffix.lower() == ".json"
    }
    candidates = sorted(filter(_is_coco_candidate, json_paths))
    for keyword in ("instances", *split.value):  # the official archive also has captions, keypoints and other splits
        candidates = [path for path in candidates if keyword in path.name.lower()] or candidates
    return candidates


def _is_coco_candidate(path: Path) -> bool:
    """Exclude small metadata files, such as Label Studio's notes.json, which accompany YOLO or VOC annotations."""
    return path.is_file() and (path.stat().st_size > _MAX_SNIFFED_BYTES or '"images"' in read_text(path))


def _check_coordinates(image_path: Path, entry: dict[str, Any], boxes: list[Box]) -> list[bool]:
    """Return whether each box is far outside the image. Raises ValueError if `entry` records another image size."""
    try:
        width, height = read_oriented_size(image_path)
    except ImageError:  # reported when the image is decoded
        return [False] * len(boxes)
    recorded_size = tuple(parse_number(str(entry.get(field) or 0), field) for field in ("width", "height"))
    if all(recorded_size) and recorded_size != (width, height):
        raise ValueError(
            f"width and height are {recorded_size[0]:g}x{recorded_size[1]:g}, but the image is {width}x{height}, so "
            "its boxes could be in the pixels of either size. Use the image that was annotated, or correct width and "
            "height, and scale each bbox if the image was resized after annotation."
        )
    return [max(box.xyxy[2] / width, box.xyxy[3] / height) > 1 + _BORDER_TOLERANCE for box in boxes]


def _check_box_units(json_path: Path, boxes: list[Box], outside_count: int) -> None:
    """Raise DatasetError if the boxes as a whole cannot be [x, y, width, height] in the pixels of their images."""
    if 0 < max(max(box.xyxy) for box in boxes) <= _MAX_NORMALIZED_COORDINATE:
        problem = "has only bbox values of about 0 to 1"
    elif outside_count > _MAX_OUTSIDE_FRACTION * len(boxes):
        problem = f"has {outside_count} of {len(boxes)} boxes that extend far outside their images"
    else:
        return
    raise DatasetError(
        f"{json_path} {problem}; expected each bbox as [x, y, width, height] in the image's pixels.",
        remedy="Convert normalized coordinates to pixels and corners to sizes, and scale the boxes of resized images.",
    )

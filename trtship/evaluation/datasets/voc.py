"""Reads a detection dataset in Pascal VOC's XML format, including the variants that LabelImg writes."""

import logging
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote
from xml.etree import ElementTree

from trtship.batch.directories import has_image_suffix, walk_files, walk_images
from trtship.evaluation.datasets.files import Split, find_entry, find_split_directory, list_entries
from trtship.evaluation.datasets.labelled import Box, Dataset
from trtship.evaluation.datasets.parsing import AnnotationErrors, parse_number, read_lines, read_text
from trtship.runtime.imaging.images import read_oriented_size

log = logging.getLogger(__name__)

_ANNOTATION_DIRECTORY_NAMES = ("annotations", "annotation", "xml", "xmls", "labels")
_IMAGE_DIRECTORY_NAMES = ("jpegimages", "images", "image", "imgs")
_BOOLEAN_VALUES = {"": False, "0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}


def can_read(path: Path, split: Split) -> bool:
    """Return whether `path` is a directory with XML files for `split`."""
    return path.is_dir() and any(_walk_xml_files(_find_directories(path, split)[1]))


def read_dataset(path: Path, split: Split) -> Dataset:
    """Read the images that have an XML file. `path` is the dataset's root or its annotation directory."""
    root, annotation_directory, image_directory = _find_directories(path, split)
    images_by_key = {_get_sample_key(image, image_directory): image for image in walk_images(image_directory)}
    errors = AnnotationErrors()
    class_ids: dict[str, int] = {}
    boxes_by_image: dict[Path, list[Box]] = {}
    for xml_path in _list_annotation_files(root, annotation_directory, split, errors):
        with errors.collect_errors(xml_path):
            annotation = _parse_xml(xml_path)
            keys = _list_image_keys(annotation, xml_path, annotation_directory)
            image = next((images_by_key[key] for key in keys if key in images_by_key), None)
            if image is None:
                raise ValueError(f"{image_directory} has no image with the stem {keys[0]!r}. Add the image.")
            if image in boxes_by_image:
                raise ValueError(f"another XML file already annotates {image.name}. Keep only one of them.")
            image_size, boxes = _read_image_size(annotation, image), []
            for object_number, element in enumerate(annotation.findall("object"), start=1):
                with errors.collect_errors(f"{xml_path}, object {object_number}"):
                    boxes.append(_parse_box(element, image_size, class_ids))
            boxes_by_image[image] = list(dict.fromkeys(boxes))
    errors.raise_if_any(path)
    if len(images_by_key) > len(boxes_by_image):
        log.info(
            "Using the %d of %d images in %s that are annotated",
            len(boxes_by_image),
            len(images_by_key),
            image_directory,
        )
    return Dataset.from_boxes(boxes_by_image.items(), dict(enumerate(class_ids)))


def _find_directories(path: Path, split: Split) -> tuple[Path, Path, Path]:
    """Return the dataset's root, annotation directory and image directory."""
    if path.name.lower() in _ANNOTATION_DIRECTORY_NAMES and find_entry(path.parent, *_IMAGE_DIRECTORY_NAMES):
        path = path.parent
    root = path if find_entry(path, *_ANNOTATION_DIRECTORY_NAMES) else find_split_directory(path, split)
    image_directory = find_entry(root, *_IMAGE_DIRECTORY_NAMES) or root
    annotation_directory = find_entry(root, *_ANNOTATION_DIRECTORY_NAMES) or image_directory
    return root, find_split_directory(annotation_directory, split), find_split_directory(image_directory, split)


def _walk_xml_files(directory: Path) -> Iterator[Path]:
    return (path for path in walk_files(directory) if path.suffix.lower() == ".xml")


def _get_sample_key(path: Path, directory: Path) -> str:
    """Return the key that an image shares with its XML file: the case-folded relative path without the suffix."""
    return str(path.relative_to(directory).with_suffix("")).casefold()


def _list_image_keys(annotation: ElementTree.Element, xml_path: Path, annotation_directory: Path) -> list[str]:
    """Return the possible keys of the annotated image, in order of preference."""
    if has_image_suffix(xml_path.stem):  # a.jpg.xml
        return [Path(xml_path.stem).stem.casefold()]
    # Files are often renamed after annotation, so <filename> is only the fallback.
    recorded_stem = PureWindowsPath(annotation.findtext("filename", "").strip()).stem
    return [
        _get_sample_key(xml_path, annotation_directory),
        recorded_stem.casefold(),
        PureWindowsPath(unquote(recorded_stem)).name.casefold(),
    ]


def _list_annotation_files(
    root: Path, annotation_directory: Path, split: Split, errors: AnnotationErrors
) -> list[Path]:
    """Return the XML files that ImageSets/Main lists for `split`, or all of them if there is no such list."""
    paths_by_key = {_get_sample_key(path, annotation_directory): path for path in _walk_xml_files(annotation_directory)}
    image_sets_directory = find_entry(root, "imagesets")
    main_directory = image_sets_directory and find_entry(image_sets_directory, "main")
    list_path = main_directory and split.select_path(
        filter(read_lines, list_entries(main_directory)), lambda path: path.stem
    )
    if not list_path:
        return list(paths_by_key.values())
    xml_paths = []
    for name in dict.fromkeys(read_lines(list_path)):
        with errors.collect_errors(list_path):
            if name.casefold() not in paths_by_key:
                raise ValueError(f"{name!r} is listed, but {annotation_directory} has no {name}.xml.")
            xml_paths.append(paths_by_key[name.casefold()])
    return xml_paths


def _parse_xml(xml_path: Path) -> ElementTree.Element:
    """Return the <annotation> element, with all tags in lowercase and without namespaces."""
    try:
        annotation = ElementTree.fromstring(read_text(xml_path).strip())
    except ElementTree.ParseError as error:
        raise ValueError(f"the file is not well-formed XML ({error}).") from None
    for element in annotation.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if annotation.tag != "annotation":
        raise ValueError(f"the root element of a Pascal VOC file must be <annotation>, got <{annotation.tag}>.")
    return annotation


def _read_image_size(annotation: ElementTree.Element, image: Path) -> tuple[int, int]:
    """Return the image's width and height, which must equal <size>. LabelImg writes 0 there for an unknown size."""
    actual_size = read_oriented_size(image)
    recorded_size = tuple(
        parse_number(annotation.findtext(f"size/{tag}", "").strip() or "0", f"<{tag}>") for tag in ("width", "height")
    )
    if all(recorded_size) and recorded_size != actual_size:
        raise ValueError(
            f"<size> is {recorded_size[0]:g}x{recorded_size[1]:g}, but {image.name} is "
            f"{actual_size[0]}x{actual_size[1]}. Correct <size> if the boxes match the image, or annotate it again."
        )
    return actual_size


def _parse_box(element: ElementTree.Element, image_size: tuple[int, int], class_ids: dict[str, int]) -> Box:
    """Parse an <object>, and clip its box to the image. A new class name is added to `class_ids`."""
    width, height = image_size
    xmin, xmax, ymin, ymax = (
        parse_number(_get_required_text(element, f"bndbox/{tag}"), f"<{tag}>")
        for tag in ("xmin", "xmax", "ymin", "ymax")
    )
    # The minimum and the maximum are swapped if the box was drawn from another corner than the top left.
    x1, x2 = sorted(min(max(x, 0), width) for x in (xmin, xmax))
    y1, y2 = sorted(min(max(y, 0), height) for y in (ymin, ymax))
    if x2 <= 1 and y2 <= 1 and (x2 % 1 or y2 % 1):
        raise ValueError(
            f"<bndbox> must be in pixels, got the normalized coordinates ({xmin:g}, {ymin:g}, {xmax:g}, {ymax:g}). "
            "Multiply them by the image's width and height."
        )
    if min(xmin, xmax) > width or min(ymin, ymax) > height or max(xmin, xmax) < 0 or max(ymin, ymax) < 0:
        raise ValueError(
            f"<bndbox> ({xmin:g}, {ymin:g}, {xmax:g}, {ymax:g}) has no area inside the {width}x{height} image."
        )
    difficult_text = element.findtext("difficult", "").strip()
    difficult = _BOOLEAN_VALUES.get(difficult_text.lower().removesuffix(".0"))
    if difficult is None:
        raise ValueError(f"<difficult> must be 0 or 1, got {difficult_text!r}.")
    class_id = class_ids.setdefault(_get_required_text(element, "name"), len(class_ids))
    return Box(class_id, (x1, y1, x2, y2), difficult=difficult)


def _get_required_text(element: ElementTree.Element, xpath: str) -> str:
    if not (text := element.findtext(xpath, "").strip()):
        raise ValueError(f"<{xpath.rpartition('/')[2]}> is missing or empty.")
    return text

"""Datasets whose meaning is ambiguous are rejected, and those that are only untidy are read."""

import json

import pytest

from tests.evaluation.datasets.test_box_formats import (
    CLASS_LIST,
    DETECTOR_SPEC,
    FIRE_BOX,
    format_voc_object,
    format_voc_xml,
    read_boxes,
    write_files,
)
from trtship.bundle import InputSpec, ModelSpec
from trtship.errors import DatasetError
from trtship.evaluation.dataset_loading import read_dataset

FIRE_BBOX = (20, 10, 40, 20)
FIRE_ROW = "1 0.2 0.2 0.2 0.2"


def format_coco_json(*filenames, size=(200, 100), bboxes=(FIRE_BBOX,)):
    return json.dumps(
        {
            "images": [{"id": name, "file_name": name, "width": size[0], "height": size[1]} for name in filenames],
            "categories": [{"id": 0, "name": "fire"}],
            "annotations": [{"image_id": name, "category_id": 0, "bbox": box} for name in filenames for box in bboxes],
        }
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (400, 200)}, "width and height are 400x200, but the image is 200x100"),
        ({"size": ("100", "200")}, "width and height are 100x200"),
        ({"bboxes": [(0.1, 0.1, 0.2, 0.2)]}, "only bbox values of about 0 to 1"),
        ({"bboxes": [(100, 50, 190, 90)]}, "1 of 1 boxes that extend far outside"),
    ],
)
def test_coco_boxes_in_other_units_are_rejected(tmp_path, options, message):
    with pytest.raises(DatasetError, match=message):
        read_boxes(write_files(tmp_path, {"a.jpg": None, "result.json": format_coco_json("a.jpg", **options)}))


@pytest.mark.parametrize("size", [(0, 0), (None, None), ("200", 100.0)])
def test_coco_size_may_be_unknown_or_a_string(tmp_path, size):
    write_files(tmp_path, {"a.jpg": None, "result.json": format_coco_json("a.jpg", size=size)})
    assert read_boxes(tmp_path) == {"a": [FIRE_BOX]}


@pytest.mark.parametrize(
    "filenames",
    [
        ("..\\..\\label-studio\\media\\upload\\4\\a b.jpg", "..\\..\\label-studio\\media\\upload\\5\\c.jpg"),
        ("C:\\Users\\me\\a b.jpg", "images/c.jpg"),
        ("/nonexistent/images/a b.jpg", "/nonexistent/images/c.jpg"),
        ("a%20b.jpg", "c.jpg"),
        ("/data/local-files/?d=set%5Ca%20b.jpg", "/data/local-files/?d=c.jpg"),
        ("s3://bucket/a%20b.jpg?version=1", "s3://bucket/c.jpg"),
    ],
)
def test_coco_paths_from_another_machine_are_resolved(tmp_path, filenames):
    write_files(tmp_path, {"images/a b.jpg": None, "images/c.jpg": None, "result.json": format_coco_json(*filenames)})
    assert read_dataset(tmp_path, DETECTOR_SPEC).images == [tmp_path / "images/a b.jpg", tmp_path / "images/c.jpg"]


def test_coco_paths_keep_the_directories_that_distinguish_images(tmp_path):
    names = ("day/a.jpg", "night/late/a.jpg")
    write_files(tmp_path, {**dict.fromkeys(names), "result.json": format_coco_json(*(f"D:/set/{x}" for x in names))})
    assert read_dataset(tmp_path, DETECTOR_SPEC).images == [tmp_path / name for name in names]


@pytest.mark.parametrize(
    ("filenames", "images", "message"),
    [
        (["D:/day/a.jpg", "D:/night/a.jpg"], ["images/a.jpg"], "was not found"),
        (["D:/set/val/a.jpg"], ["train/a.jpg"], "was not found"),
        (["D:/set/a.jpg"], ["day/a.jpg", "night/a.jpg"], "Both .* contain the images"),
    ],
)
def test_coco_path_is_not_matched_to_another_image(tmp_path, filenames, images, message):
    with pytest.raises(DatasetError, match=message):
        read_boxes(write_files(tmp_path, {**dict.fromkeys(images), "result.json": format_coco_json(*filenames)}))


@pytest.mark.parametrize("line", ["C:\\set\\a b.jpg", "/nonexistent/set/a%20b.jpg"])
def test_yolo_image_list_from_another_machine_is_resolved(tmp_path, line):
    files = {"data.yaml": "val: val.txt\nnames: [no, fire]", "val.txt": line, "a b.jpg": None, "a b.txt": FIRE_ROW}
    assert read_boxes(write_files(tmp_path, files)) == {"a b": [FIRE_BOX]}


@pytest.mark.parametrize(
    "files",
    [
        {"result.json": format_coco_json("a.jpg", bboxes=(FIRE_BBOX, (5, 5, 0, 9)))},
        {"a.xml": format_voc_xml(format_voc_object(), format_voc_object(box=(5, 5, 9, 5)))},
        {"a.txt": f"{FIRE_ROW}\n1 0.5 0.5 0 0.1", "classes.txt": CLASS_LIST},
    ],
)
def test_zero_area_box_is_skipped_and_counted(tmp_path, caplog, files):
    assert read_boxes(write_files(tmp_path, {"a.jpg": None, **files})) == {"a": [FIRE_BOX]}
    assert "Skipped 1 box with zero area, in a.jpg" in caplog.text
    assert read_dataset(tmp_path, DETECTOR_SPEC).skipped_box_count == 1


@pytest.mark.parametrize(
    "extra_columns",
    [
        "0.9",
        "0.9 1",
        "0.9 17",
        "0.15 0.15 0.25 0.22",
        "0.15 0.15 0 0 0 0 0.25 0.22",
        "0.15 0.15 1 0.25 0.22 1",
        "0.15 0.15 2 0.25 0.22 2",
        "0.15 0.15 0.9 0.25 0.22 0.8",
        "0.15 0.15 2",
    ],
)
def test_yolo_box_with_extra_columns_is_rejected(tmp_path, extra_columns):
    write_files(tmp_path, {"a.jpg": None, "a.txt": f"{FIRE_ROW} {extra_columns}", "classes.txt": CLASS_LIST})
    with pytest.raises(DatasetError, match=r"a.txt, line 1: .*confidence.*keypoint"):
        read_boxes(tmp_path)


@pytest.mark.parametrize(
    ("row", "config"),
    [
        ("1 .2 .1 .3 .2 .2 .3 .1 .2", ""),
        ("1 .2 .1 .3 .1 .1 .3 .2 .1", ""),
        ("1 .2 .1 .3 .1 .1 .3", "task: segment"),
    ],
)
def test_yolo_polygon_or_oriented_box_gives_its_bounding_box(tmp_path, row, config):
    write_files(tmp_path, {"a.jpg": None, "a.txt": row, "data.yaml": f"names: [no, fire]\n{config}"})
    assert read_boxes(tmp_path) == {"a": [FIRE_BOX]}


def read_directory_classes(directory, names, labels):
    write_files(directory, {f"{name}/a.jpg": b"" for name in names})
    dataset = read_dataset(directory, ModelSpec(tuple(map(str, labels)), InputSpec.for_yolo(64)))
    return {
        image.parent.name: truth.class_id[0] for image, truth in zip(dataset.images, dataset.ground_truths, strict=True)
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (range(12), "directory 10 is class 10 in numeric order, but class 2 in torchvision's ImageFolder"),
        (range(4), "directory 2 is class 2 in numeric order, but class 4"),
        (range(1, 13), "has a class directory 12, but the model has no class names"),
    ],
)
def test_numbered_directories_are_rejected_if_their_order_is_ambiguous(tmp_path, names, message):
    with pytest.raises(DatasetError, match=message):
        read_directory_classes(tmp_path, names, range(12))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (list(map(str, range(10))), range(10)),
        ([f"{index:02}" for index in range(12)], range(12)),
        (sorted(map(str, range(12))), sorted(map(str, range(12)))),
    ],
)
def test_numbered_directories_are_read_if_their_order_is_known(tmp_path, names, labels):
    assert read_directory_classes(tmp_path, names, labels) == {name: index for index, name in enumerate(names)}

"""Mapping COCO categories and class directories to a model's labels, and the errors of both readers."""

import json

import numpy as np
import pytest

from tests.evaluation.factories import create_classes, create_detections
from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec
from trtship.errors import DatasetError
from trtship.evaluation.dataset_loading import read_dataset
from trtship.evaluation.scoring import compute_accuracy

INPUT_SPEC = InputSpec.for_yolo(64)
DETECTOR_SPEC = ModelSpec(("toothbrush", "dog", "person", "car"), INPUT_SPEC, DecodedBoxHead(1, False, False))
CLASSIFIER_SPEC = ModelSpec(
    ("tench, Tinca tinca", "crane", "sea lion", "crane"), INPUT_SPEC, synsets=("n01", "n02", "n03", "n04")
)
# By file name: COCO's category id, the model's class id, and the bbox.
ANNOTATIONS = {"b c.png": (90, 0, [1, 2, 10, 20]), "火.jpg": (1, 2, [5, 5, 9, 9]), "sub/a.jpg": (3, 3, [0, 0, 30, 7])}


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return directory


def create_single_detection(class_id, bbox):
    x, y, width, height = bbox
    return create_detections((class_id, 0.9, x, y, x + width, y + height))


@pytest.fixture
def coco_path(tmp_path):
    create_empty_files(tmp_path / "val", *ANNOTATIONS)
    document = {
        "images": [{"id": name, "file_name": name} for name in ANNOTATIONS],
        "categories": [{"id": 1, "name": "Person"}, {"id": 3, "name": "car"}, {"id": 90, "name": "toothbrush"}],
        "annotations": [
            {"id": 0, "image_id": name, "category_id": category_id, "bbox": bbox}
            for name, (category_id, _, bbox) in ANNOTATIONS.items()
        ],
    }
    json_path = tmp_path / "annotations/val.json"
    json_path.parent.mkdir()
    json_path.write_text(json.dumps(document))
    return json_path


def test_coco_categories_map_to_model_labels_by_name(coco_path):
    root = coco_path.parents[1]
    for path in (coco_path, root):
        dataset = read_dataset(path, DETECTOR_SPEC)
        assert dataset.images == [root / "val" / name for name in ANNOTATIONS]
        results = [create_single_detection(class_id, bbox) for _, class_id, bbox in ANNOTATIONS.values()]
        assert compute_accuracy(results, dataset) == pytest.approx(100)
        results[0] = create_single_detection(1, [1, 2, 10, 20])
        assert compute_accuracy(results, dataset) == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("toothbrush", "unicorn", "not among the model's labels: 'unicorn'"),
        ('"file_name": "sub/a.jpg"', '"file_name": "z.jpg"', r"is missing 1 of the images .* z\.jpg"),
        ('"id": "sub/a.jpg"', '"id": "b c.png"', "In 'images': the id b c.png is not unique"),
        ('"category_id": 3', '"category_id": 4', "annotation 3: category_id 4 is not an id in 'categories'"),
        ('"bbox"', '"box"', "In 'annotations': the field 'bbox' is missing"),
        ("[5, 5, 9, 9]", "[5, NaN, 9, 9]", "annotation 2: each bbox value must be a finite number, got 'nan'"),
        ("[5, 5, 9, 9]", "[5, 5, -9, 9]", r"bbox must be \[x, y, width, height\] .* -9, 9\] for image_id '火.jpg'"),
        ("{", "", "is not valid COCO detection JSON"),
    ],
)
def test_coco_reader_reports_invalid_field(coco_path, original, replacement, message):
    coco_path.write_text(coco_path.read_text().replace(original, replacement))
    with pytest.raises(DatasetError, match=message):
        read_dataset(coco_path, DETECTOR_SPEC)


def test_class_directory_reader_skips_hidden_and_non_image_files(tmp_path):
    create_empty_files(tmp_path, "n01/.DS_Store", "n01/Thumbs.db", "n01/._x.jpg", "n01/x.JPG", "__MACOSX/n01/y.jpg")
    assert read_dataset(tmp_path, CLASSIFIER_SPEC).images == [tmp_path / "n01/x.JPG"]


def test_class_directories_map_to_model_labels_by_name_synonym_or_wordnet_id(tmp_path):
    directories = ("val/Sea_Lion", "val/n04", "val/tinca tinca", "val/.cache", "train/n02")
    create_empty_files(tmp_path, *(f"{directory}/a.jpg" for directory in directories))
    dataset = read_dataset(tmp_path, CLASSIFIER_SPEC)
    assert [ground_truth.class_id.tolist() for ground_truth in dataset.ground_truths] == [[2], [3], [0]]
    results = [create_classes(np.eye(4)[class_id]) for class_id in (2, 1, 0)]
    assert compute_accuracy(results, dataset) == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("filename", "message"),
    [
        ("0/a.jpg", "not among the model's labels: '0'"),
        ("crane/a.jpg", "more than one model label: 'crane'"),
        ("a.jpg", "no class directories"),
    ],
)
def test_read_dataset_rejects_unknown_ambiguous_or_missing_class_directory(tmp_path, filename, message):
    with pytest.raises(DatasetError, match=message):
        read_dataset(create_empty_files(tmp_path, filename), CLASSIFIER_SPEC)

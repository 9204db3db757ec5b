import cv2
import numpy as np
import pytest

from tests.synthetic_images import encode_image, write_shape_dataset
from trtship.bundle import Task
from trtship.errors import DatasetError
from trtship.evaluation.dataset_loading import read_task_dataset
from trtship.evaluation.datasets import Split
from trtship.export.samples import get_sample_image_paths
from trtship.runtime.imaging.images import load_rgb_image
from trtship.training.splits import split_dataset, write_fold


def get_image_stems(dataset):
    return {path.stem for path in dataset.images}


def test_split_groups_near_duplicates_independently_of_filenames(tmp_path):
    for image_index, path in enumerate(get_sample_image_paths()[:6]):
        pixels, class_directory = np.asarray(load_rgb_image(path)), tmp_path / "ab"[image_index % 2]
        height, width, _ = pixels.shape
        variants = (pixels, pixels[:, ::-1], cv2.resize(pixels, (200, 150)), pixels[height // 6 :, width // 7 :])
        class_directory.mkdir(exist_ok=True)
        for index, variant in enumerate(variants):
            (class_directory / f"{image_index}{index}.jpg").write_bytes(encode_image(variant, "JPEG", quality=60))
    split = split_dataset(tmp_path, Task.CLASSIFY, 6)
    validation_stems = sorted(sorted(get_image_stems(fold.validation)) for fold in split.folds)
    assert validation_stems == [[f"{image_index}{index}" for index in range(4)] for image_index in range(6)]
    for index, path in enumerate(list(tmp_path.glob("*/*"))):
        path.rename(path.with_stem(f"renamed{-index}"))
    assert split_dataset(tmp_path, Task.CLASSIFY, 6).digest == split.digest


def test_generated_split_is_stratified_80_20_and_skips_invalid_files(tmp_path, caplog):
    write_shape_dataset(tmp_path, [*range(0, 60, 2), *range(1, 20, 2)], boxes=False)
    (tmp_path / "red/page.jpg").write_text("<html>")
    (fold,) = split_dataset(tmp_path, Task.CLASSIFY, None).folds
    assert np.bincount([ground_truth.class_id[0] for ground_truth in fold.validation.ground_truths]).tolist() == [2, 6]
    assert len(get_image_stems(fold.training) | get_image_stems(fold.validation)) == 40
    assert len(fold.training.images) == 32
    assert "page.jpg" in caplog.text


def test_predefined_split_is_preserved_and_validated(tmp_path, caplog):
    write_shape_dataset(tmp_path / "train", range(6), boxes=False)
    assert len(split_dataset(tmp_path, Task.CLASSIFY, None).folds[0].training.images) < 6
    write_shape_dataset(tmp_path / "val", range(5, 9), boxes=False)
    (tmp_path / "val/red").rename(tmp_path / "val/Red")
    split = split_dataset(tmp_path, Task.CLASSIFY, None)
    assert (split.labels, get_image_stems(split.folds[0].validation)) == (("blue", "red"), set("5678"))
    assert "1 validation images have near-duplicates" in caplog.text
    (tmp_path / "val/Red").rename(tmp_path / "val/reds")
    with pytest.raises(DatasetError, match=r"'reds'.*as in the training images"):
        split_dataset(tmp_path, Task.CLASSIFY, None)


def test_split_rejects_classification_dataset_with_one_class(tmp_path):
    write_shape_dataset(tmp_path, range(0, 10, 2), boxes=False)
    with pytest.raises(DatasetError, match=r"at least 2 classes.*'red'"):
        split_dataset(tmp_path, Task.CLASSIFY, None)


def test_write_fold_round_trips_detection_dataset(tmp_path):
    split = split_dataset(write_shape_dataset(tmp_path / "data", range(10), boxes=True), Task.DETECT, None)
    (fold,) = split.folds
    write_fold(fold, split.labels, tmp_path / "split")
    for subset, expected in ((Split.TRAINING, fold.training), (Split.HELD_OUT, fold.validation)):
        actual = read_task_dataset(tmp_path / "split", Task.DETECT, subset)
        assert [path.resolve() for path in actual.images] == expected.images
        assert actual.class_names == {0: "red", 1: "blue"}
        np.testing.assert_allclose(
            [ground_truth.xyxy for ground_truth in actual.ground_truths],
            [ground_truth.xyxy for ground_truth in expected.ground_truths],
        )

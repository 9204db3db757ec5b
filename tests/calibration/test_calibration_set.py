import shutil
from collections import Counter

import cv2
import numpy as np
import pytest

from tests.synthetic_images import create_scene, encode_image, write_images
from trtship.calibration.calibration_set import sample_calibration_set, sample_validation_images
from trtship.errors import DatasetError
from trtship.evaluation.checks.validation_set import create_validation_set


def get_checksums(images):
    return [image.sha256 for image in images]


def create_near_duplicates():
    pixels = create_scene(0, 240, 180)
    return {
        "original.png": encode_image(pixels),
        "copy.png": encode_image(pixels),
        "small.jpg": encode_image(cv2.resize(pixels, (160, 120), interpolation=cv2.INTER_AREA), "JPEG", quality=50),
        "darker.png": encode_image((pixels * 0.8).astype(np.uint8)),
        "shifted.png": encode_image(pixels[1:, 1:]),
    }


def test_sample_depends_only_on_seed_and_file_content(tmp_path):
    directory = write_images(tmp_path / "original", 80)
    (renamed_directory := tmp_path / "renamed").mkdir()
    for index, path in zip(np.random.default_rng(0).permutation(80), directory.iterdir(), strict=True):
        shutil.copy(path, renamed_directory / f"{index}.jpg")
    original, renamed = sample_calibration_set(directory, 20), sample_calibration_set(renamed_directory, 20)
    reseeded = sample_calibration_set(directory, 20, seed=1)
    assert len(original.images) == 20 and get_checksums(original.images) == get_checksums(renamed.images)
    assert get_checksums(original.held_out_images) == get_checksums(renamed.held_out_images)
    assert get_checksums(original.held_out_images) != get_checksums(reseeded.held_out_images)
    assert not set(original.images) & set(original.held_out_images)


@pytest.mark.parametrize(
    ("file_count", "count", "expected_sizes"),
    [(31, 256, (31, 0)), (32, 256, (16, 16)), (128, 256, (96, 32)), (128, 8, (8, 64))],
)
def test_sample_holds_out_images_if_there_are_at_least_32(tmp_path, file_count, count, expected_sizes):
    sample = sample_calibration_set(write_images(tmp_path, file_count), count)
    assert (len(sample.images), len(sample.held_out_images)) == expected_sizes


def test_sample_balances_classes_of_training_split(tmp_path):
    write_images(tmp_path / "train/safe", 300)
    write_images(tmp_path / "train/fire", 40, first_seed=500)
    write_images(tmp_path / "val/fire", 10, first_seed=600)
    class_counts = Counter(image.path.parent for image in sample_calibration_set(tmp_path, 16).images)
    assert class_counts == {tmp_path / "train/safe": 8, tmp_path / "train/fire": 8}


def test_sample_stratifies_detection_dataset_by_rarest_box(tmp_path):
    for index, image_path in enumerate(sorted(write_images(tmp_path, 30).iterdir())):
        image_path.with_suffix(".txt").write_text("0 .5 .5 .1 .1\n" + "1 .5 .5 .2 .2" * (index < 4))
    (config_path := tmp_path / "data.yaml").write_text("train: .\nnames: [fire, knife]")
    for source in (tmp_path, config_path):
        assert sum(int(image.path.stem) < 4 for image in sample_calibration_set(source, 8).images) == 4


def test_sample_covers_every_brightness_quartile(tmp_path):
    for index in range(28):
        (tmp_path / f"{index}.png").write_bytes(encode_image(create_scene(index) // 4 + 60 * (index % 4)))
    for seed in range(3):
        images = sample_calibration_set(tmp_path, 4, seed).images
        assert sorted(int(image.path.stem) % 4 for image in images) == [0, 1, 2, 3]


def test_sample_skips_near_duplicates_and_ignores_system_files(tmp_path):
    for name, content in create_near_duplicates().items():
        (tmp_path / name).write_bytes(content)
    for name in (".DS_Store", "Thumbs.db", "._x.jpg", "PHOTO.JPG"):
        (tmp_path / name).write_bytes(encode_image(create_scene(len(name)), "JPEG"))
    record = sample_calibration_set(tmp_path).to_record("auto")
    assert len(record.images) == 2 and "PHOTO.JPG" in record.images
    assert list(record.skipped.values()) == ["duplicate"] * 4


def test_validation_set_excludes_and_reports_duplicates_of_calibration_images(tmp_path, caplog):
    duplicates = create_near_duplicates()
    (calibration_directory := tmp_path / "calibration").mkdir()
    (calibration_directory / "a.png").write_bytes(duplicates["original.png"])
    validation_directory = write_images(tmp_path / "validation", 5, 100)
    (validation_directory / "b.jpg").write_bytes(duplicates["small.jpg"])
    record = sample_calibration_set(calibration_directory).to_record("auto")

    validation_set = create_validation_set(sample_validation_images(validation_directory), record)
    assert validation_set.excluded_duplicates == [validation_directory / "b.jpg"] and len(validation_set.images) == 5
    assert "1 of the 6 validation images" in caplog.text
    with pytest.raises(DatasetError, match="All 1 validation images overlap"):
        create_validation_set(sample_validation_images(calibration_directory), record)


def test_sample_avoids_validation_images_or_uses_at_most_half(tmp_path):
    paths = sorted(write_images(tmp_path, 60).iterdir())
    sample = sample_calibration_set(tmp_path, validation_paths=paths[:20])
    assert {image.path for image in sample.images} == set(paths[20:])
    assert len(sample_calibration_set(tmp_path, validation_paths=paths).images) == 30

"""Deterministic synthetic images and datasets."""

import io

import cv2
import numpy as np
from PIL import Image

import trtship


def create_scene(seed, width=120, height=90):
    """Return RGB pixels of a smooth colour gradient with four solid rectangles."""
    rng = np.random.default_rng(seed)
    pixels = cv2.resize(rng.integers(0, 256, (3, 3, 3), np.uint8), (width, height))
    for _ in range(4):
        x, y = rng.integers(0, width), rng.integers(0, height)
        pixels[y : y + height // 3, x : x + width // 3] = rng.integers(0, 256, 3)
    return pixels


def create_noise(seed, width, height):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encode_image(image, image_format="PNG", **save_options):
    """Encode a PIL image or a pixel array to bytes."""
    pil_image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    pil_image.save(buffer := io.BytesIO(), image_format, **save_options)
    return buffer.getvalue()


def write_images(directory, count, first_seed=0):
    """Write `count` scenes as 000.jpg, 001.jpg and so on. Returns `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        (directory / f"{index:03}.jpg").write_bytes(encode_image(create_scene(first_seed + index), "JPEG"))
    return directory


SHAPE_CLASSES = {"red": (230, 40, 30), "blue": (30, 60, 230)}


def create_shape_image(seed, width=80, height=64):
    """Return (pixels, class ID, xyxy box) for a dark scene that contains one bright rectangle."""
    rng, pixels = np.random.default_rng(seed), create_scene(seed, width, height) // 3
    box_width, box_height = rng.integers(height // 3, height * 2 // 3, 2)
    x, y = rng.integers(0, (width - box_width, height - box_height))
    pixels[y : y + box_height, x : x + box_width] = list(SHAPE_CLASSES.values())[seed % 2]
    return pixels, seed % 2, np.array([x, y, x + box_width, y + box_height])


def write_shape_dataset(directory, seeds, *, boxes):
    """Write one shape image per seed, in YOLO format if `boxes` is true and in class directories otherwise."""
    for seed in seeds:
        pixels, class_id, box = create_shape_image(seed)
        image_directory = directory if boxes else directory / list(SHAPE_CLASSES)[class_id]
        image_directory.mkdir(parents=True, exist_ok=True)
        (image_directory / f"{seed}.png").write_bytes(encode_image(pixels))
        if boxes:
            top_left, bottom_right = np.split(box / [80, 64, 80, 64], 2)
            row = [class_id, *(top_left + bottom_right) / 2, *bottom_right - top_left]
            np.savetxt(directory / f"{seed}.txt", [row], "%g")
            (directory / "classes.txt").write_text("\n".join(SHAPE_CLASSES))
    return directory


def write_model_labelled_dataset(bundle, directory, count, first_seed=1000):
    """Write `count` scenes whose ground truth is the bundle's FP32 predictions, as class directories or YOLO labels."""
    with trtship.load(bundle, precision="fp32", device="cpu") as model:
        for image_path in sorted(write_images(directory, count, first_seed).iterdir()):
            result = model.predict(image_path, iou=0.6, max_detections=30)
            if isinstance(result, trtship.Classes):
                (directory / result.labels[0]).mkdir(exist_ok=True)
                image_path.rename(directory / result.labels[0] / image_path.name)
                continue
            top_left, bottom_right = np.split(result.xyxy / [120, 90, 120, 90], 2, axis=1)
            rows = np.column_stack([result.class_id, (top_left + bottom_right) / 2, bottom_right - top_left])
            np.savetxt(image_path.with_suffix(".txt"), rows[(bottom_right > top_left).all(axis=1)], "%g")
            (directory / "classes.txt").write_text("\n".join(result.class_names))
    return directory

"""The generated inputs of scaling.py: image directories, datasets and models of a requested size."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from trtship.batch.directories import list_images

_MAX_DISTINCT_IMAGES = 3000  # only the dataset readers use more, and they decode no pixels
_BOXES_PER_IMAGE = 7


class ScalingInputs:
    """The values of a command's placeholders, for `str.format_map`.

    `{size}` is `size`. Any other placeholder names an input, which is written under the working directory on first use.
    """

    def __init__(self, data_directory: Path, size: int, labels: Sequence[str]) -> None:
        self._size, self._labels = size, labels
        self._source_paths = list_images(data_directory / "coco/val2017")

    def __getitem__(self, placeholder: str) -> str:
        if placeholder == "size":
            return str(self._size)
        write_input, suffix = {
            "images": (self._write_images, ""),
            "tar": (self._write_tar, "/images.tar"),
            "classes": (self._write_class_directories, ""),
            "coco": (self._write_coco_dataset, ""),
            "yolo": (self._write_yolo_dataset, ""),
            "voc": (self._write_voc_dataset, ""),
            "network": (self._write_model_factory, "/network.py:create_network"),
        }[placeholder]
        directory = Path(f"{placeholder}{self._size}")
        if not directory.exists():
            directory.mkdir()
            write_input(directory)
        return f"{directory}{suffix}"

    def _generate_samples(self) -> Iterator[tuple[Path, list[list[int]]]]:
        """Yield the path of each randomly cropped image, with random boxes as [class id, x, y, width, height]."""
        Path("crops").mkdir(exist_ok=True)
        for index in range(self._size):
            path, rng = Path(f"crops/{index:06}.jpg").absolute(), np.random.default_rng(index)
            class_ids = rng.integers(0, len(self._labels), _BOXES_PER_IMAGE)
            boxes = np.column_stack([class_ids, rng.integers(9, 50, (_BOXES_PER_IMAGE, 4))]).tolist()
            if not path.exists():
                self._write_crop(index, path)
            yield path, boxes

    def _write_crop(self, index: int, path: Path) -> None:
        if index >= _MAX_DISTINCT_IMAGES:
            path.hardlink_to(path.with_stem(f"{index % _MAX_DISTINCT_IMAGES:06}"))
            return
        image = Image.open(self._source_paths[index % len(self._source_paths)]).convert("RGB")
        left, top, right, bottom = np.random.default_rng(index).uniform(0, 0.2, 4) * (image.size * 2)
        image.crop((left, top, image.width - right, image.height - bottom)).save(path, quality=90)

    def _write_images(self, directory: Path) -> None:
        for path, _ in self._generate_samples():
            (directory / path.name).hardlink_to(path)

    def _write_tar(self, directory: Path) -> None:
        with tarfile.open(directory / "images.tar", "w") as archive:
            archive.add(self["images"])

    def _write_class_directories(self, directory: Path) -> None:
        for path, boxes in self._generate_samples():
            (class_directory := directory / "ab"[boxes[0][0] % 2]).mkdir(exist_ok=True)
            (class_directory / path.name).hardlink_to(path)

    def _write_coco_dataset(self, directory: Path) -> None:
        self._write_images(directory)
        samples = list(self._generate_samples())
        content = {
            "images": [{"id": path.stem, "file_name": path.name} for path, _ in samples],
            "annotations": [
                {"image_id": path.stem, "category_id": self._labels[class_id], "bbox": xywh}
                for path, boxes in samples
                for class_id, *xywh in boxes
            ],
            "categories": [{"id": label, "name": label} for label in self._labels],
        }
        (directory / "labels.json").write_text(json.dumps(content))

    def _write_yolo_dataset(self, directory: Path) -> None:
        self._write_images(directory)
        (directory / "classes.txt").write_text("\n".join(self._labels))
        for path, boxes in self._generate_samples():
            normalized_boxes = np.add(boxes, [0, 20, 20, 0, 0]) / [1, 100, 100, 100, 100]
            np.savetxt(directory / f"{path.stem}.txt", normalized_boxes, "%g")

    def _write_voc_dataset(self, directory: Path) -> None:
        self._write_images(directory)
        for path, boxes in self._generate_samples():
            with Image.open(path) as image:
                size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
            objects = "".join(
                f"<object><name>{self._labels[class_id]}</name>"
                f"<bndbox><xmin>{x}</xmin><ymin>{y}</ymin><xmax>60</xmax><ymax>60</ymax></bndbox></object>"
                for class_id, x, y, *_ in boxes
            )
            (directory / f"{path.stem}.xml").write_text(f"<annotation>{size}{objects}</annotation>")

    def _write_model_factory(self, directory: Path) -> None:
        """The parameter count grows with the square of the width, so it is about `size` times YOLOv5n's."""
        width = 4 * round(4 * self._size**0.5)
        (directory / "network.py").write_text(
            "from tests.networks import create_detector\n"
            f"def create_network(): return create_detector(width={width}, size=320)\n"
        )

"""The images that a benchmark times and evaluates."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from PIL import Image

from trtship.batch.directories import list_images
from trtship.bundle import ModelSpec
from trtship.bundle.store import compute_sha256
from trtship.errors import DatasetError, ImageError
from trtship.evaluation.dataset_loading import read_dataset
from trtship.evaluation.datasets import Dataset
from trtship.export.samples import get_sample_image_paths
from trtship.runtime.imaging.images import decode_image
from trtship.types import StrPath

HASH_LENGTH = 12  # hexadecimal digits of each SHA-256 in a report's `settings`
_MAX_TIMED_IMAGES = 16


@dataclass(frozen=True)
class Workload:
    dataset: Dataset | None
    image_paths: Sequence[Path]
    timed_images: list[bytes]  # an evenly spaced subset of `image_paths`, encoded
    uses_sample_images: bool

    @classmethod
    def from_options(cls, spec: ModelSpec, data: StrPath | None, images: StrPath | None) -> Self:
        """Time the directory `images`, or else the dataset `data`, or else the bundled sample images as JPEG.

        Raises DatasetError if an image to be timed cannot be decoded.
        """
        dataset = None if data is None else read_dataset(Path(data), spec)
        if paths := list_images(Path(images)) if images else dataset.images if dataset else []:
            timed_paths = paths[:: max(1, len(paths) // _MAX_TIMED_IMAGES)][:_MAX_TIMED_IMAGES]
            return cls(dataset, paths, list(map(_read_valid_image, timed_paths)), uses_sample_images=False)
        paths = get_sample_image_paths()
        return cls(dataset, paths, list(map(_encode_as_jpeg, paths)), uses_sample_images=True)

    def compute_hashes(self) -> dict[str, str | None]:
        """Hash the timed images and the dataset's ground truth, independently of the directory that holds them.

        Baseline files store these hashes, so the hashed representation must not change.
        """
        # The bytes of the re-encoded sample images depend on the JPEG encoder's version.
        image_bytes = b"" if self.uses_sample_images else b"".join(self.timed_images)
        annotations = self.dataset and [
            (path.name, path.stat().st_size, ground_truth.class_id.tolist(), ground_truth.xyxy.round().tolist())
            for path, ground_truth in zip(self.dataset.images, self.dataset.ground_truths, strict=True)
        ]
        return {
            "images": compute_sha256(image_bytes)[:HASH_LENGTH],
            "dataset": compute_sha256(ascii(annotations).encode())[:HASH_LENGTH] if annotations else None,
        }


def _read_valid_image(path: Path) -> bytes:
    encoded = path.read_bytes()
    try:
        decode_image(encoded)
    except ImageError as error:
        raise DatasetError(f"Cannot decode the benchmark image {path}. {error}") from None
    return encoded


def _encode_as_jpeg(path: Path) -> bytes:
    Image.fromarray(decode_image(path.read_bytes())).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()

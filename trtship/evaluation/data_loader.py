"""Preprocessed images, decoded once and cached in a temporary file, so that memory use stays constant."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from trtship.bundle import InputSpec
from trtship.errors import CalibrationError, DatasetError, ImageError
from trtship.progress import track_iteration
from trtship.runtime.cpu import parallel_map
from trtship.runtime.imaging.decoding import preprocess_image
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.imaging.preprocessing import create_identity_transform, normalize_pixels
from trtship.runtime.model import Model
from trtship.runtime.network_access import get_network_pipeline
from trtship.runtime.pipelines.interface import PreprocessedImage
from trtship.types import Float32Array


@dataclass(frozen=True)
class CalibrationDataLoader:
    """A thread-safe sequence of normalized input tensors, each with a batch size of 1."""

    input_spec: InputSpec
    file_descriptor: int  # of the cache, which holds consecutive uint8 arrays of `input_spec.image_shape`
    image_indices: range

    def __len__(self) -> int:
        return len(self.image_indices)

    def __getitem__(self, index: int) -> Float32Array:
        return normalize_pixels(self._read_pixels(self.image_indices[index])[None], self.input_spec)

    def take_first(self, count: int) -> Self:
        """Return a loader for the first `count` images, which shares this loader's cache."""
        return replace(self, image_indices=self.image_indices[:count])

    def run_model(self, model: Model, progress_label: str) -> Iterator[list[Float32Array]]:
        """Yield the model's raw outputs for each image. The backend may reuse their memory for the next image."""
        for image_index in track_iteration(self.image_indices, progress_label, len(self)):
            image = PreprocessedImage(self._read_pixels(image_index), create_identity_transform(self.input_spec))
            yield get_network_pipeline(model).compute_raw_outputs([image])

    def _read_pixels(self, image_index: int) -> Pixels:
        pixels = np.empty(self.input_spec.image_shape, np.uint8)
        os.preadv(self.file_descriptor, [pixels.data], image_index * pixels.size)
        return pixels


@contextmanager
def cache_inputs(image_paths: Sequence[Path], input_spec: InputSpec) -> Iterator[CalibrationDataLoader]:
    """Preprocess the images, and yield a loader that is valid inside the block.

    Raises DatasetError for an invalid image, and CalibrationError if the temporary directory is full.
    """

    def preprocess_file(path: Path) -> bytes:
        try:
            return preprocess_image(path, input_spec).tobytes()
        except ImageError as error:
            raise DatasetError(f"Cannot decode the image {path}. {error}") from None

    with ExitStack() as stack:
        directory = tempfile.gettempdir()
        try:
            # The buffered writer is separate, so that a failed flush is not repeated when the cache is closed.
            descriptor = stack.enter_context(tempfile.TemporaryFile(dir=directory, buffering=0)).fileno()
            with open(descriptor, "wb", closefd=False) as file:
                file.writelines(
                    track_iteration(
                        parallel_map(preprocess_file, image_paths), "Preprocessing images", len(image_paths)
                    )
                )
        except OSError as error:
            raise CalibrationError(
                f"Cannot cache the preprocessed images in the temporary directory {directory}: {error.strerror}. "
                f"The cache needs {math.ceil(len(image_paths) * math.prod(input_spec.image_shape) / 2**20):,} MiB.",
                remedy=f"Free space in {directory}, set TMPDIR to a directory with enough space, or use fewer images.",
            ) from error
        yield CalibrationDataLoader(input_spec, descriptor, range(len(image_paths)))

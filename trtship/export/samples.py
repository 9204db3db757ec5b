"""Built-in sample images and synthetic patterns, for running a model without user data."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import resources
from pathlib import Path

import numpy as np

from trtship.bundle import InputSpec
from trtship.errors import ImageError
from trtship.runtime.imaging.images import load_rgb_image
from trtship.runtime.imaging.preprocessing import create_input_tensor
from trtship.types import Float32Array

_MAX_PROBE_IMAGES = 16
_SAMPLE_FILENAMES = (
    "chelsea.png",
    "coffee.png",
    "motorcycle_left.png",
    "astronaut.png",
    "rocket.jpg",
    "camera.png",
    "grass.png",
    "hubble_deep_field.jpg",
)


def get_sample_image_paths() -> list[Path]:
    """Return the paths of eight photographs from scikit-image's data directory."""
    return [Path(str(resources.files("skimage") / "data" / name)) for name in _SAMPLE_FILENAMES]


def get_reference_image_paths() -> list[Path]:
    """Return the four sample images that a bundle stores to verify engines. All are CC0 or in the public domain."""
    return [path for path in get_sample_image_paths() if path.stem in ("chelsea", "coffee", "astronaut", "rocket")]


def load_sample_inputs(input_spec: InputSpec) -> list[Float32Array]:
    """Return one preprocessed batch of size 1 for each sample image."""
    return [create_input_tensor(load_rgb_image(path), input_spec) for path in get_sample_image_paths()]


def generate_probe_inputs(input_spec: InputSpec, images: Sequence[Path]) -> Iterator[Float32Array]:
    """Yield inputs for measuring activation ranges: the sample images, the first 16 `images` and test patterns."""
    yield from load_sample_inputs(input_spec)
    for path in images[:_MAX_PROBE_IMAGES]:
        with suppress(ImageError):  # calibration reports unreadable images
            yield create_input_tensor(load_rgb_image(path), input_spec)
    # Blank images, noise and sharp edges are common on the web, and produce larger activations than photographs.
    shape = (input_spec.height, input_spec.width, 3)  # a decoded image is RGB, whatever the network's channels
    y, x, _ = np.indices(shape, np.int32)
    patterns = (np.zeros(shape), np.ones(shape), np.random.default_rng(0).random(shape), (x // 4 + y // 4) % 2)
    for pattern in patterns:
        yield create_input_tensor((pattern * 255).astype(np.uint8), input_spec)

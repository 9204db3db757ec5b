"""A soak test: stream many images, 10% of them invalid. Exits 0 only if every result is correct and memory is stable.

python -m benchmarks.soak BUNDLE [IMAGES] [--count N]
"""

import argparse
import itertools
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import trtship
from tests.synthetic_images import create_scene, encode_image
from trtship.batch.directories import list_images
from trtship.runtime.model import Model

MAX_MEMORY_GROWTH = 0.03  # as a fraction, from the second tenth of the run to the last
MEMORY_SAMPLE_COUNT = 100


def read_memory_mib(field: str = "VmRSS") -> float:
    """Read `field` from /proc/self/status, in MiB: "VmRSS" is the resident set size, and "VmHWM" its peak."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def create_invalid_images() -> list[tuple[bytes, str]]:
    """Return pairs of an invalid encoded image and its expected error `kind`."""
    complete_images = [encode_image(create_scene(0, 640, 480), image_format) for image_format in ("JPEG", "PNG")]
    return [
        *((encoded[: len(encoded) // 2], "truncated") for encoded in complete_images),
        (encode_image(create_scene(0), "WEBP")[:200], "truncated"),
        (b"", "not_an_image"),
        (b"<!doctype html>", "not_an_image"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(64)), "corrupt"),
        (encode_image(Image.new("1", (70_000, 1))), "too_large"),
    ]


def run_soak_test(model: Model, valid_images: Sequence[bytes], image_count: int) -> tuple[int, list[float]]:
    """Stream `image_count` images. Returns the number of wrong or missing results, and the MiB after each 1%."""
    valid_cases = [(image, model.predict(image).to_dict()) for image in valid_images]
    invalid_cases = create_invalid_images()
    random_indices = np.random.default_rng(0).integers(0, 1 << 30, image_count)

    def iterate_cases() -> Iterator[tuple[bytes, object]]:
        """Yield each image with its expected result or error kind, in the same order on every call."""
        for index, random_index in enumerate(random_indices):
            cases = valid_cases if index % 10 else invalid_cases
            yield cases[random_index % len(cases)]

    error_count, memory_samples = 0, []
    results = model.stream(image for image, _ in iterate_cases())
    for result_count, (case, result) in enumerate(itertools.zip_longest(iterate_cases(), results), 1):
        error_count += case is None or result is None or getattr(result, "kind", result.to_dict()) != case[1]
        if result_count % (image_count // MEMORY_SAMPLE_COUNT) == 0:
            memory_samples.append(read_memory_mib())
    return error_count, memory_samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("images", nargs="?", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    arguments = parser.parse_args()
    if arguments.count < MEMORY_SAMPLE_COUNT:
        parser.error(f"--count must be at least {MEMORY_SAMPLE_COUNT}, got {arguments.count}")
    valid_images = [path.read_bytes() for path in list_images(arguments.images)[:200]] if arguments.images else []
    valid_images += [
        encode_image(create_scene(seed, 100 * seed, 480), image_format)
        for seed, image_format in enumerate(["PNG", "WEBP", "GIF", "AVIF"] * 2, 1)
    ]
    valid_images.append(encode_image(create_scene(0, 4032, 3024), "JPEG"))
    with trtship.load(arguments.bundle) as model:
        model.warm_up()
        start = time.perf_counter()
        error_count, memory_samples = run_soak_test(model, valid_images, arguments.count)
    seconds = time.perf_counter() - start
    median_mib = np.median(np.reshape(memory_samples[:MEMORY_SAMPLE_COUNT], (10, -1)), axis=1)
    print(f"{model.choice}: {arguments.count:,} images in {seconds:.0f} s, {error_count} results wrong or missing")
    print("Median resident MiB in each tenth of the run:", *median_mib.round().astype(int))
    sys.exit(bool(error_count or median_mib[-1] > median_mib[1] * (1 + MAX_MEMORY_GROWTH)))


if __name__ == "__main__":
    main()

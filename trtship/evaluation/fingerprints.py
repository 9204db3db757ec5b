"""Near-duplicate detection by perceptual hash (pHash): resized or recompressed copies, and consecutive video frames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from trtship.bundle.store import compute_sha256
from trtship.errors import ImageError
from trtship.progress import track_iteration
from trtship.runtime.cpu import parallel_map
from trtship.runtime.imaging.images import load_rgb_image
from trtship.types import Float32Array, IndexArray

_THUMBNAIL_SIZE = 48
_HASH_SIZE = 11  # the hash has one bit for each of the 11 x 11 lowest DCT frequencies, padded to two uint64
_MAX_HAMMING_DISTANCE = 16  # of 121 bits. Unrelated photographs differ in about 60.


@dataclass(frozen=True)
class Fingerprint:
    path: Path
    sha256: str
    phash: str  # in hexadecimal
    mirrored_phash: str  # of the horizontally flipped image
    brightness: float  # the mean of the grayscale thumbnail
    sharpness: float  # the mean absolute Laplacian of the grayscale thumbnail


def compute_fingerprints(paths: Sequence[Path], progress_label: str) -> Iterator[Fingerprint | ImageError]:
    """Yield the fingerprint of each file in order, or the error for a file that cannot be decoded."""
    return track_iteration(parallel_map(_compute_fingerprint, paths), progress_label, len(paths))


def _compute_fingerprint(path: Path) -> Fingerprint | ImageError:
    try:
        image = load_rgb_image(path)
    except ImageError as error:
        return error.with_traceback(None)
    assert isinstance(image, Image.Image)
    thumbnail_size = (_THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
    thumbnail = np.asarray(image.convert("L").resize(thumbnail_size, Image.Resampling.BOX), np.float32)
    return Fingerprint(
        path=path,
        sha256=compute_sha256(path.read_bytes()),
        phash=_compute_phash(thumbnail),
        mirrored_phash=_compute_phash(np.ascontiguousarray(thumbnail[:, ::-1])),
        brightness=float(thumbnail.mean()),
        sharpness=float(np.abs(cv2.Laplacian(thumbnail, -1)).mean()),
    )


def _compute_phash(thumbnail: Float32Array) -> str:
    coefficients = cv2.dct(thumbnail)[:_HASH_SIZE, :_HASH_SIZE]
    return np.packbits(coefficients > np.median(coefficients)).tobytes().hex()


class PerceptualHashIndex:
    """A list of perceptual hashes, in which a lookup matches every hash within `_MAX_HAMMING_DISTANCE`."""

    def __init__(self, phashes: Iterable[str] = ()) -> None:
        self._packed_hashes = bytearray.fromhex("".join(phashes))

    def add(self, phash: str) -> None:
        self._packed_hashes += bytes.fromhex(phash)

    def __contains__(self, phash: str) -> bool:
        return len(self.find_near_indices(phash)) > 0

    def find_near_indices(self, phash: str) -> IndexArray:
        """Return the indices, in insertion order, of the near-duplicates of `phash`."""
        words = np.frombuffer(self._packed_hashes, np.uint64)
        first_word, second_word = np.frombuffer(bytes.fromhex(phash), np.uint64)
        distances = np.bitwise_count(words[::2] ^ first_word) + np.bitwise_count(words[1::2] ^ second_word)
        return np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE)

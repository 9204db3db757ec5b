"""Groups near-duplicate images: resized, recompressed, mirrored or cropped copies, and consecutive video frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from trtship.bundle import InputSpec
from trtship.evaluation.fingerprints import Fingerprint, PerceptualHashIndex
from trtship.progress import track_iteration
from trtship.runtime.cpu import parallel_map
from trtship.runtime.imaging.decoding import preprocess_with_transform
from trtship.runtime.imaging.images import Pixels
from trtship.types import Float32Array, IndexArray

_THUMBNAIL_SPEC = InputSpec.for_yolo(256)
_MAX_KEYPOINT_COUNT = 200
_MAX_CANDIDATE_COUNT = 16  # per image
_SIMILARITY_CHUNK_ROWS = 256
_HAMMING_THRESHOLD = 50  # matching ORB descriptors differ in fewer of their 256 bits
_MIN_INLIER_COUNT = 20  # unrelated images reach about 10
# The convex hull of the inliers must exceed this area, which excludes a shared logo or caption.
_MIN_INLIER_AREA = 0.05 * (_THUMBNAIL_SPEC.height * _THUMBNAIL_SPEC.width)


@dataclass(frozen=True, eq=False)
class _OrbFeatures:
    colour_histogram: Float32Array  # has unit L2 norm
    keypoints: Float32Array  # shape (count, 2)
    descriptors: Pixels | None  # None if there are no keypoints


def group_near_duplicates(fingerprints: Sequence[Fingerprint]) -> IndexArray:
    """Return each image's group ID: its connected component in the graph of near-duplicate pairs."""
    paths = [fingerprint.path for fingerprint in fingerprints]
    pairs = np.array([*_find_phash_pairs(fingerprints), *_find_crop_pairs(paths)], np.intp).reshape(-1, 2)
    adjacency = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(len(fingerprints),) * 2)
    return np.asarray(connected_components(adjacency, directed=False)[1], np.intp)


def _find_phash_pairs(fingerprints: Sequence[Fingerprint]) -> Iterator[tuple[int, int]]:
    hash_index = PerceptualHashIndex()
    for index, fingerprint in enumerate(fingerprints):
        phashes = (fingerprint.phash, fingerprint.mirrored_phash)
        neighbours = np.concatenate([hash_index.find_near_indices(phash) for phash in phashes])
        # A few edges per image connect a component. All pairs of a static video's frames would number millions.
        yield from ((index, neighbour) for neighbour in neighbours[:_MAX_CANDIDATE_COUNT].tolist())
        hash_index.add(fingerprint.phash)


def _find_crop_pairs(paths: Sequence[Path]) -> Iterator[tuple[int, int]]:
    """Match ORB keypoints between images with similar colour histograms, since cropping changes a perceptual hash."""
    features = list(track_iteration(parallel_map(_extract_features, paths), "Finding near-duplicates", len(paths)))
    histograms = np.array([image_features.colour_histogram for image_features in features])
    neighbour_count = min(_MAX_CANDIDATE_COUNT + 1, len(paths))  # an image is its own nearest neighbour
    for start_index in range(0, len(paths), _SIMILARITY_CHUNK_ROWS):
        distances = -histograms[start_index : start_index + _SIMILARITY_CHUNK_ROWS] @ histograms.T
        nearest = np.argpartition(distances, neighbour_count - 1)[:, :neighbour_count]
        for index, neighbours in enumerate(nearest.tolist(), start_index):
            for neighbour in neighbours:
                if neighbour != index and _has_affine_match(features[index], features[neighbour]):
                    yield index, neighbour


def _extract_features(path: Path) -> _OrbFeatures:
    letterbox, transform = preprocess_with_transform(path, _THUMBNAIL_SPEC)
    pixels = transform.remove_padding(letterbox)
    histogram = cv2.calcHist([pixels], [0, 1, 2], None, [6] * 3, [0, 256] * 3).ravel()
    orb = cv2.ORB.create(_MAX_KEYPOINT_COUNT, edgeThreshold=15, fastThreshold=8)
    greyscale = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    keypoints, descriptors = orb.detectAndCompute(greyscale, None) if min(greyscale.shape) > 32 else ((), None)
    return _OrbFeatures(
        np.sqrt(histogram / histogram.sum()),
        np.array([keypoint.pt for keypoint in keypoints], np.float32),
        None if descriptors is None else np.asarray(descriptors),
    )


def _has_affine_match(first: _OrbFeatures, second: _OrbFeatures) -> bool:
    """Whether RANSAC finds an affine transform with enough inliers, spread over a large enough area."""
    if first.descriptors is None or second.descriptors is None:
        return False
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(first.descriptors, second.descriptors)
    pairs = np.array([(match.queryIdx, match.trainIdx) for match in matches if match.distance < _HAMMING_THRESHOLD])
    if len(pairs) < _MIN_INLIER_COUNT:
        return False
    first_points, second_points = first.keypoints[pairs[:, 0]], second.keypoints[pairs[:, 1]]
    inliers = first_points[cv2.estimateAffine2D(first_points, second_points, maxIters=200)[1].ravel() > 0]
    has_enough_inliers = len(inliers) >= max(_MIN_INLIER_COUNT, len(pairs) / 2)
    return has_enough_inliers and cv2.contourArea(cv2.convexHull(inliers)) > _MIN_INLIER_AREA

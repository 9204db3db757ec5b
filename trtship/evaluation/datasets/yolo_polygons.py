"""Tells YOLO polygon rows from rows of a box and extra columns, such as a confidence, a track id or keypoints."""

from collections.abc import Mapping

import numpy as np

from trtship.errors import DatasetError
from trtship.types import BoolArray, Float64Array

_BORDER_TOLERANCE = 0.02  # in normalized coordinates
# The first two vertices of a polygon form a box inside the image only in its upper left part, so a set has exceptions.
_MIN_BOX_FRACTION = 0.9


def check_polygon_rows(rows_by_location: Mapping[str, list[float]]) -> None:
    """Raise DatasetError if the rows, given without their class ids, could each be a box followed by other columns.

    Such rows all have the same length, whereas polygons usually differ in their number of vertices.
    """
    lengths = {len(row) for row in rows_by_location.values()}
    if len(lengths) != 1 or min(lengths) % 2:
        return
    rows = np.array(list(rows_by_location.values()))
    centres, half_sizes = rows[:, :2], rows[:, 2:4] / 2
    starts_with_box = ((np.abs(centres - 0.5) + half_sizes <= 0.5 + _BORDER_TOLERANCE) & (half_sizes <= 0.5)).all(
        axis=1
    )
    if starts_with_box.mean() >= _MIN_BOX_FRACTION and _find_evident_polygons(rows).mean() <= 0.5:
        location, row = next(iter(rows_by_location.items()))
        raise DatasetError(
            f"{location}: the {len(row)} values after the class id are ambiguous. They could be a polygon, or a box "
            "followed by extra columns such as a confidence, a track id or keypoints; expected one or the other.",
            remedy="If they start with a box, keep only the first 5 columns of each row. If they are polygons, add "
            "`task: segment` to data.yaml.",
        )


def _find_evident_polygons(rows: Float64Array) -> BoolArray:
    """Return which rows are closed outlines, oriented boxes, or have vertices that cannot be keypoints of their box."""
    if rows.shape[1] == 6:
        return np.zeros(len(rows), bool)
    points = rows.reshape(len(rows), -1, 2)
    is_closed = (points[:, 0] == points[:, -1]).all(axis=1)
    is_parallelogram = (np.abs(points[:, 0] + points[:, 2] - points[:, 1] - points[:, 3]) < 1e-3).all(axis=1)
    is_outside_box = (np.abs(points[:, 2:] - points[:, :1]) > points[:, 1:2] / 2 + _BORDER_TOLERANCE).any(axis=2)
    is_labelled = points[:, 2:].any(axis=2)  # a keypoint that is not labelled is (0, 0)
    has_repeated_vertex = (points[:, 1:] == points[:, :-1]).all(axis=2).any(axis=1)
    has_outside_vertices = ((is_outside_box & is_labelled).mean(axis=1) >= 0.5) & ~has_repeated_vertex
    could_have_triples = np.bool_(rows.shape[1] % 3 == 1)  # keypoints of x, y and a visibility or a confidence
    is_polygon: BoolArray = (
        is_closed | (is_parallelogram & (rows.shape[1] == 8)) | (has_outside_vertices & ~could_have_triples)
    )
    return is_polygon

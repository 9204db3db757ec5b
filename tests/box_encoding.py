"""Encoding known boxes in each box format, independently of the package's decoders."""

import numpy as np


def create_grid(height, width, strides=(8, 16, 32)):
    """Return the x, y and stride of each cell, in (stride, y, x) order."""
    return np.float32(
        [
            (
                x,
                y,
                s,
            )
            for s in strides
            for y in range(height // s)
            for x in range(width // s)
        ]
    )


def encode_boxes(xyxy, box_format, height, width):
    """`xyxy` is shaped (..., boxes, 4). For "yolox", there must be one box for each cell of `create_grid`."""
    name, _, unit = box_format.partition("-")
    corners = np.asarray(xyxy, np.float64) / ([width, height] * 2 if unit else 1)
    top_left, size = corners[..., :2], corners[..., 2:] - corners[..., :2]
    if name == "yolox":
        cells, strides = np.split(create_grid(height, width), [2], axis=1)
        parts = [(top_left + size / 2) / strides - cells, np.log(size / strides)]
    else:
        parts = {
            "cxcywh": [top_left + size / 2, size],
            "xywh": [top_left, size],
            "xyxy": [corners],
            "yxyx": [corners[..., [1, 0, 3, 2]]],
        }[name]
    return np.concatenate(parts, axis=-1).astype(np.float32)


def create_cell_boxes(height, width):
    """Return one box for each cell of `create_grid`, centred on the cell and 1.5 cells wide and 0.75 cells high."""
    cells, strides = np.split(create_grid(height, width), [2], axis=1)
    return np.hstack([cells - np.array([0.25, -0.125]), cells + np.array([1.25, 0.875])]) * strides

"""The interface of a head family, and the numerical verification of the heads that it proposes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from trtship.bundle import GridHead, InputSpec, ModelSpec
from trtship.runtime.postprocess.detection import decode_rows
from trtship.runtime.postprocess.heads import get_head_layout
from trtship.types import Float32Array

_TOLERANCE = 1e-3
# 8-bit rounding moves a grid coordinate or a stride by up to 1% of the input's size, and DFL's bins by 1/8 of a cell.
_QUANTIZED_TOLERANCE, _QUANTIZED_CELL_TOLERANCE = 1e-2, 0.125


@dataclass(frozen=True, eq=False)
class HeadCandidate:
    """A possible interpretation of a graph's final convolutions as a detection head. Arrays have no batch axis."""

    head: GridHead
    class_count: int
    tensor_names: list[list[str]]  # for each level, the convolution outputs that form its raw output
    raw_outputs: list[Float32Array]  # in the layout of `head`
    expected_rows: Float32Array  # the graph's (cx, cy, width, height, *scores) rows, in the order of `decode_rows`


# The (channels, y, x) outputs of the final convolutions, by increasing stride and then by tensor name in graph order.
FeatureMapsByStride = dict[int, dict[str, Float32Array]]
# Takes the feature maps and the graph's decoded output for one image. Returns the heads that their shapes allow.
HeadProposer = Callable[[FeatureMapsByStride, Float32Array], list[HeadCandidate]]


def verify_candidate(candidate: HeadCandidate, input_spec: InputSpec, has_quantized_constants: bool = False) -> bool:
    """Whether the runtime's decoder reproduces the graph's boxes and scores from the candidate's raw outputs.

    `has_quantized_constants` allows for the rounding of the grid, strides and anchors in the graph's decoding.
    """
    layout = get_head_layout(ModelSpec(("",) * candidate.class_count, input_spec, candidate.head))
    _, xyxy, scores = decode_rows(candidate.raw_outputs, layout, 0)
    expected_boxes, expected_scores = candidate.expected_rows[:, :4], candidate.expected_rows[:, 4:]
    if len(xyxy) != len(expected_boxes):
        return False
    boxes = np.column_stack([(xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]])
    size = max(input_spec.height, input_spec.width)
    relative_tolerance, pixel_tolerance = _TOLERANCE, _TOLERANCE * size / 10
    if has_quantized_constants:
        relative_tolerance = _QUANTIZED_TOLERANCE
        pixel_tolerance = _QUANTIZED_TOLERANCE * size + _QUANTIZED_CELL_TOLERANCE * max(candidate.head.strides)
    boxes_match = np.allclose(boxes, expected_boxes, rtol=relative_tolerance, atol=pixel_tolerance)
    return boxes_match and np.allclose(scores, expected_scores, rtol=_TOLERANCE, atol=_TOLERANCE / 10)

"""Post-processing for detectors: thresholding, box decoding and NMS. cuda/nms.cu is the GPU counterpart.

Both do the same float32 operations in the same order, so they keep the same boxes. Only DFL boxes can differ, in their
last bits.
"""

from collections.abc import Sequence

import numpy as np

from trtship.bundle import GridHead, ModelSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import NonFiniteError
from trtship.runtime.imaging.preprocessing import ResizeTransform, Shape
from trtship.runtime.postprocess.heads import HeadLayout, get_head_layout
from trtship.runtime.postprocess.interface import Alignment, DevicePostprocessorFactory, TaskPostprocessor
from trtship.runtime.postprocess.nms import round_down_to_float32, suppress_sorted_boxes
from trtship.runtime.postprocess.row_matching import MAX_SORTED_ROWS, RowTable, align_rows, is_sorted_descending
from trtship.runtime.postprocess.scores import select_top_k, sigmoid, softmax
from trtship.runtime.results import MAX_CANDIDATES, Detections, Outcome, PredictOptions
from trtship.types import Float32Array, IndexArray

MAX_LOG_SIZE = 20  # keeps the area of a YOLOX box finite; nms.cu has the same constant
_MAX_SELECTED_ROWS = 2048  # a head with more rows is taken to be dense, unless they are sorted


class DetectionPostprocessor(TaskPostprocessor):
    result_type = Detections

    def __init__(self, spec: ModelSpec, input_shape: Shape | None) -> None:
        super().__init__(spec, input_shape)
        self._layout = get_head_layout(spec, input_shape)

    def process_batch(
        self, outputs: Sequence[Float32Array], transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for index, transform in enumerate(transforms):
            try:
                outcomes.append(self._detect_objects([output[index] for output in outputs], transform, options))
            except NonFiniteError:
                outcomes.append(NonFiniteError())  # without the traceback, which refers to `outputs`
        return outcomes

    @staticmethod
    def get_device_factory() -> DevicePostprocessorFactory:
        from trtship.runtime.cuda.nms import CudaNms  # deferred, because that module imports this package

        return CudaNms

    @staticmethod
    def get_grid_head(spec: ModelSpec) -> GridHead | None:
        return spec.head if isinstance(spec.head, GridHead) else None

    @staticmethod
    def split_outputs(outputs: Sequence[Float32Array], spec: ModelSpec) -> Sequence[Float32Array]:
        """Decoded boxes are split from their scores, because pixel coordinates would mask the scores' errors."""
        layout = get_head_layout(spec)
        if not layout.box_format:
            return outputs
        return np.split(outputs[0], [4], axis=1 if layout.levels[0].transposed else 2)

    @staticmethod
    def align_outputs(
        expected: Sequence[Float32Array], actual: Sequence[Float32Array], spec: ModelSpec
    ) -> list[Alignment]:
        """The order of decoded boxes does not affect the detections, so their rows are also matched by content."""
        layout = get_head_layout(spec)
        is_complete = sum(part.size for part in expected) == layout.row_count * layout.value_count
        if layout.priors is not None or not is_complete:
            return TaskPostprocessor.align_outputs(expected, actual, spec)
        expected_table, actual_table = _create_row_table(expected, layout), _create_row_table(actual, layout)
        alignments = [list(zip(expected_table.parts, actual_table.parts, strict=True))]
        is_sorted = layout.row_count <= MAX_SORTED_ROWS and is_sorted_descending(expected_table.scores)
        if is_sorted or can_select_rows(layout):
            alignments.append(align_rows(expected_table, actual_table, is_sorted or not layout.nms))
        return alignments

    def _detect_objects(
        self, outputs: Sequence[Float32Array], transform: ResizeTransform, options: PredictOptions
    ) -> Detections:
        """Threshold the raw values, decode only the rows that pass, and apply NMS."""
        layout = self._layout
        threshold = layout.compute_logit_threshold(options.confidence)
        selected_rows, values = _select_rows(outputs, layout, threshold)
        activation = np.asarray if layout.box_format else sigmoid
        class_values = values[:, layout.class_columns]
        if options.multi_label:
            row_indices, class_id = np.nonzero(class_values > threshold)
        else:
            row_indices, class_id = np.arange(len(values)), class_values.argmax(axis=1)
        scores = activation(class_values[row_indices, class_id])
        if layout.objectness:
            scores = scores * activation(values[:, 4])[row_indices]
        elif layout.class_index:
            class_id = _read_class_indices(values, layout)[row_indices]

        candidates = np.flatnonzero(scores > round_down_to_float32(options.confidence))
        ranked = candidates[select_top_k(scores[None, candidates], MAX_CANDIDATES)[0]]
        row_indices, class_id, scores = row_indices[ranked], class_id[ranked], scores[ranked]
        xyxy = decode_boxes(values, selected_rows, layout)[row_indices]
        if layout.nms:
            keep_indices = suppress_sorted_boxes(xyxy, class_id, options.iou, options.max_detections)
        else:
            keep_indices = np.arange(min(len(xyxy), options.max_detections))
        xyxy = transform.to_original(xyxy[keep_indices])
        return Detections(scores[keep_indices], class_id[keep_indices], self._labels, xyxy, len(candidates))


def decode_rows(
    outputs: Sequence[Float32Array], layout: HeadLayout, confidence: float
) -> tuple[IndexArray, Float32Array, Float32Array]:
    """The index, box and class scores of each row that may exceed `confidence`, before NMS."""
    rows, values = _select_rows(outputs, layout, layout.compute_logit_threshold(confidence))
    return rows, decode_boxes(values, rows, layout), compute_class_scores(values, layout)


def compute_class_scores(values: Float32Array, layout: HeadLayout) -> Float32Array:
    """The (rows, classes) scores of the rows in `values`."""
    if layout.class_index:
        return np.asarray(values[:, 4:5] * (np.rint(values[:, 5:]) == np.arange(layout.class_count)))
    scores = values[:, -layout.class_count - layout.objectness :]
    scores = scores if layout.box_format else sigmoid(scores)
    return scores[:, 1:] * scores[:, :1] if layout.objectness else scores


def can_select_rows(layout: HeadLayout) -> bool:
    """Whether the network may choose its rows with TopK or NMS, so that a row's index does not identify its box."""
    return layout.priors is None and layout.row_count <= _MAX_SELECTED_ROWS


def _create_row_table(parts: Sequence[Float32Array], layout: HeadLayout) -> RowTable:
    """`parts` are one image's flattened boxes and scores. A class index is expanded to a score for each class."""
    row_count, is_transposed = layout.row_count, layout.levels[0].transposed
    boxes, scores = (part.reshape(-1, row_count).T if is_transposed else part.reshape(row_count, -1) for part in parts)
    class_scores = compute_class_scores(np.hstack([boxes, scores]), layout)
    is_sorted_by_objectness = layout.objectness and is_sorted_descending(scores[:, 0])
    row_scores = scores[:, 0] if is_sorted_by_objectness else class_scores.max(axis=1)
    return RowTable(row_scores, [boxes, class_scores if layout.class_index else scores])


def _read_class_indices(values: Float32Array, layout: HeadLayout) -> IndexArray:
    """Raises NonFiniteError for an index that has no label, which makes the output as unusable as a NaN does."""
    indices = np.rint(values[:, 5])
    if ((indices < 0) | (indices >= layout.class_count)).any():
        raise NonFiniteError
    return indices.astype(np.intp)


def _require_finite(values: Float32Array) -> Float32Array:
    if not np.isfinite(values).all():
        raise NonFiniteError
    return values


def _select_rows(
    outputs: Sequence[Float32Array], layout: HeadLayout, threshold: np.float32
) -> tuple[IndexArray, Float32Array]:
    """The indices and values of the rows whose objectness, or else highest class value, exceeds `threshold`."""
    indices, values, first_row = [], [], 0
    for output, level in zip(outputs, layout.levels, strict=True):
        shape = (level.row_count, layout.value_count)
        table = output.reshape(shape[::-1]).T if level.transposed else output.reshape(shape)
        if layout.objectness:
            row_scores = table[:, 4].copy()
        else:
            row_scores = _require_finite(table[:, layout.class_columns]).max(axis=1)
        selected = np.flatnonzero(_require_finite(row_scores) > threshold)
        indices.append(selected + first_row)
        values.append(table[selected])
        first_row += level.row_count
    return np.concatenate(indices), _require_finite(np.concatenate(values))


def decode_boxes(values: Float32Array, rows: IndexArray, layout: HeadLayout) -> Float32Array:
    """The x1, y1, x2, y2 in input pixels of `values`, which are the rows of the head at the indices `rows`."""
    centre, size = values[:, :2], values[:, 2:4]
    if layout.priors is None:
        if layout.box_format is BoxFormat.YXYX:
            centre, size = centre[:, ::-1], size[:, ::-1]
        if layout.box_scale:
            scale = np.array(layout.box_scale, np.float32)
            centre, size = centre * scale, size * scale
        if layout.box_format is not BoxFormat.CXCYWH:  # the first two values are the top left corner
            return np.concatenate([centre, centre + size if layout.box_format is BoxFormat.XYWH else size], axis=1)
    elif layout.box_format:
        priors = layout.priors[rows]
        centre = (centre + priors[:, :2]) * priors[:, 2:3]
        size = np.exp(np.minimum(size, MAX_LOG_SIZE), dtype=np.float64).astype(np.float32) * priors[:, 2:3]
    else:
        priors = layout.priors[rows]
        if reg_max := layout.reg_max:
            distances = softmax(values[:, : 4 * reg_max].reshape(-1, 4, reg_max)) @ np.arange(reg_max, dtype=np.float32)
            centre = priors[:, :2] + np.float32(0.5)
            corners = np.concatenate([centre - distances[:, :2], centre + distances[:, 2:]], axis=1)
            return np.asarray(corners * priors[:, 2:3])
        doubled_sigmoid = sigmoid(values[:, :4]) * np.float32(2)
        centre = (doubled_sigmoid[:, :2] - np.float32(0.5) + priors[:, :2]) * priors[:, 2:3]
        size = doubled_sigmoid[:, 2:] * doubled_sigmoid[:, 2:] * priors[:, 3:]
    half_size = size * np.float32(0.5)
    return np.concatenate([centre - half_size, centre + half_size], axis=1)

"""Testing a detector's outputs on the sample images against what each box format implies."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.export.samples import load_sample_inputs
from trtship.runtime.postprocess.detection import compute_class_scores, decode_boxes
from trtship.runtime.postprocess.heads import get_head_layout
from trtship.runtime.postprocess.nms import box_iou
from trtship.runtime.results import PredictOptions
from trtship.types import Float32Array, IndexArray

_CONFIDENCE = PredictOptions.confidence
_MIN_VALID_FRACTION = 0.9
_CENTRE_MARGIN = 0.1  # of the input's size
_MAX_RELATIVE_SIZE = 2  # of a normalized or YOLOX box, in units of the input's size
_MIN_PIXEL_EXTENT = 1 / 16  # of the input's size; smaller values are normalized or in cells
_YOLOX_OFFSET_RANGE = (-1, 1.5)  # of the median offset, in cells
_MIRRORED_BOX_COUNT, _MIN_MIRRORED_BOX_COUNT, _MIN_MIRROR_AGREEMENT = 5, 3, 0.6
_MIN_GRID_ROWS = 32
_DUPLICATE_IOU, _MIN_DUPLICATE_FRACTION = 0.8, 0.3


class SampleOutputs:
    """A detector's outputs on the sample images, with the images along the first axis."""

    def __init__(self, run_model: Callable[[Float32Array], Float32Array], input_spec: InputSpec) -> None:
        self.input_spec, self._run_model, self._inputs = input_spec, run_model, load_sample_inputs(input_spec)
        self.values = np.concatenate([run_model(batch) for batch in self._inputs])

    @cached_property
    def mirror_values(self) -> tuple[Float32Array, Float32Array]:
        """The outputs for each image at half size in the top left quadrant, and for the mirror image of that input."""
        inputs = []
        for batch in self._inputs:
            thumbnail = batch[..., ::2, ::2]
            canvas = np.ones_like(batch) * batch.mean(axis=(2, 3), keepdims=True)
            canvas[..., : thumbnail.shape[2], : thumbnail.shape[3]] = thumbnail
            inputs.append(canvas)
        return (
            np.concatenate([self._run_model(canvas) for canvas in inputs]),
            np.concatenate([self._run_model(canvas[..., ::-1].copy()) for canvas in inputs]),
        )


@dataclass(frozen=True, eq=False)
class _DecodedRows:
    """Each array is shaped (images, rows, ...)."""

    values: Float32Array  # the four box values, as the model returns them
    boxes: Float32Array  # x1, y1, x2, y2, as fractions of the input's width and height
    scores: Float32Array  # the highest class score
    class_ids: IndexArray


class BoxHypothesis:
    """The interpretation of a detector's outputs as `head`, with the tests that support or contradict it."""

    def __init__(self, head: DecodedBoxHead, labels: Sequence[str], samples: SampleOutputs) -> None:
        self.head, self._samples = head, samples
        self._layout = get_head_layout(ModelSpec(tuple(labels), samples.input_spec, head))
        self._rows = self._decode_outputs(samples.values)

    def is_plausible(self) -> bool:
        """Whether nearly all boxes are valid, both among all rows that are not padding and among the detections."""
        return min(self._measure_valid_fraction(0), self._measure_valid_fraction(_CONFIDENCE)) >= _MIN_VALID_FRACTION

    def is_contradicted(self) -> bool:
        """Whether most detections are invalid boxes."""
        return self._measure_valid_fraction(_CONFIDENCE) < 0.5

    def is_mirror_equivariant(self) -> bool:
        """Whether mirroring the image mirrors the detections. It is false for a model that detects nothing."""
        original, mirrored = map(self._decode_outputs, self._samples.mirror_values)
        agreements = []
        for image_index in range(len(original.boxes)):
            boxes = _select_top_boxes(original, image_index, _MIRRORED_BOX_COUNT, _CONFIDENCE)
            candidates = _select_top_boxes(mirrored, image_index, 4 * _MIRRORED_BOX_COUNT, _CONFIDENCE / 4)
            expected = np.column_stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]])
            # A box that also matches without mirroring is no evidence: it may be constant and symmetric.
            agreements += list(
                _compute_ious(expected, candidates).max(axis=1, initial=0)
                - _compute_ious(boxes, candidates).max(axis=1, initial=0)
            )
        return len(agreements) >= _MIN_MIRRORED_BOX_COUNT and bool(np.median(agreements) >= _MIN_MIRROR_AGREEMENT)

    @cached_property
    def grid_offset(self) -> float:
        """The distance of the mean box centre from the input's centre, as a fraction of the input's size.

        It is infinite unless the centres scan the whole input in row-major order, as those of a dense head do.
        """
        boxes = self._rows.boxes
        if self.head.strides or self.head.boxes < _MIN_GRID_ROWS:  # YOLOX's decoding adds a grid to any values
            return math.inf
        centres, sizes = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
        # Confusing a corner with the centre moves the mean by half the mean size.
        offsets = np.abs(centres.mean(axis=(0, 1)) - 0.5)
        is_centred = (offsets < sizes.mean(axis=(0, 1)) / 4).all()
        is_spread = (np.abs(centres.std(axis=1).mean(axis=0) - 12**-0.5) < 0.1).all()  # as a uniform distribution is
        # A run of consecutive rows spans a few grid lines, so its mean y varies between runs and its mean x does not.
        run_length = 2 * int(self.head.boxes**0.5)
        runs = centres.mean(axis=0)[: self.head.boxes // run_length * run_length].reshape(-1, run_length, 2)
        x_spread, y_spread = runs.mean(axis=1).std(axis=0)
        is_row_major = y_spread > max(2 * x_spread, 0.1)
        return float(offsets.mean()) if is_centred and is_spread and is_row_major else math.inf

    def has_duplicates(self) -> bool:
        """Whether many detections repeat a higher-scoring one, as they do before NMS."""
        rows, is_duplicate = self._rows, list[bool]()
        for boxes, scores, class_ids in zip(rows.boxes, rows.scores, rows.class_ids, strict=True):
            indices = np.argsort(-scores)[: min((scores > _CONFIDENCE).sum(), PredictOptions.max_detections)]
            is_same_class = class_ids[indices, None] == class_ids[indices]
            overlaps = is_same_class & (_compute_ious(boxes[indices], boxes[indices]) > _DUPLICATE_IOU)
            is_duplicate += list(np.tril(overlaps, -1).any(axis=1))
        return bool(sum(is_duplicate) > _MIN_DUPLICATE_FRACTION * len(is_duplicate))

    def _decode_outputs(self, outputs: Float32Array) -> _DecodedRows:
        tables, input_spec = outputs.mT if self.head.boxes_last else outputs, self._samples.input_spec
        boxes = np.stack([decode_boxes(table, np.arange(len(table)), self._layout) for table in tables])
        scores = np.stack([compute_class_scores(table, self._layout) for table in tables])
        size = np.array([input_spec.width, input_spec.height] * 2, np.float32)
        return _DecodedRows(tables[..., :4], boxes / size, scores.max(axis=2), scores.argmax(axis=2))

    def _measure_valid_fraction(self, min_score: float) -> float:
        """The fraction of the boxes above `min_score` that have a valid size, and a centre in or near the input."""
        selected, input_spec = self._rows.scores > min_score, self._samples.input_spec
        if not selected.any():
            return 1
        values, boxes = self._rows.values[selected], self._rows.boxes[selected]
        centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
        is_valid = (sizes >= 0) & (np.abs(centres - 0.5) <= 0.5 + _CENTRE_MARGIN)
        if self.head.box_format is BoxFormat.YOLOX:
            lowest, highest = _YOLOX_OFFSET_RANGE
            is_valid &= (sizes <= _MAX_RELATIVE_SIZE) & (lowest <= np.median(values[:, :2]) <= highest)
        elif self.head.box_format.is_normalized:
            is_valid &= sizes <= _MAX_RELATIVE_SIZE
        else:
            min_extent = max(_MIN_PIXEL_EXTENT * min(input_spec.height, input_spec.width), _MAX_RELATIVE_SIZE)
            is_valid &= self._rows.values.max() > min_extent
        return float(is_valid.all(axis=1).mean())


def _select_top_boxes(rows: _DecodedRows, image_index: int, count: int, min_score: float) -> Float32Array:
    scores = rows.scores[image_index]
    boxes: Float32Array = rows.boxes[image_index, np.argsort(-scores)[: min(count, (scores > min_score).sum())]]
    return boxes


def _compute_ious(first: Float32Array, second: Float32Array) -> Float32Array:
    return np.asarray(np.nan_to_num(box_iou(first.T[:, :, None], second.T[:, None])))

"""Benchmarking a detector: head decoding in PyTorch, torchvision's NMS, and comparing boxes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import ops

from trtship.batch.annotation import annotate_image
from trtship.benchmarks.tasks.base import (
    MAX_DISPLAYED_PREDICTIONS,
    AccuracyPlotKind,
    PredictionDiff,
    ScoredBenchmarkTask,
    select_predictions,
)
from trtship.bundle import AnchorHead, DecodedBoxHead, DflHead, Head, ModelSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import NonFiniteError
from trtship.evaluation.agreement import match_scores
from trtship.evaluation.tasks.detection import match_boxes
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.postprocess.detection import MAX_LOG_SIZE
from trtship.runtime.postprocess.heads import HeadLayout, get_head_layout
from trtship.runtime.results import MAX_CANDIDATES, Detections, PredictOptions

_get_cached_layout = lru_cache(maxsize=4)(get_head_layout)


class DetectionBenchmarkTask(ScoredBenchmarkTask[Detections]):
    accuracy_plot = AccuracyPlotKind.PRECISION_RECALL
    accuracy_caption = "The IoU threshold is 0.5."
    disagreement_caption = "Only the boxes with the largest score changes are drawn."
    thumbnail_height_rem = 24

    def postprocess_outputs(
        self, outputs: Sequence[Tensor], spec: ModelSpec, transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Detections]:
        assert spec.head
        batch_rows, layout = decode_head(outputs, spec.head), _get_cached_layout(spec)
        batch_rows = _convert_class_indices(_convert_boxes(batch_rows, layout), layout)
        options = options if layout.nms else replace(options, iou=1)
        return [
            _apply_nms(rows, transform, options, spec.labels)
            for rows, transform in zip(batch_rows, transforms, strict=True)
        ]

    def compare_predictions(self, expected: Detections, actual: Detections) -> PredictionDiff:
        """Select the boxes whose score changed by over half the largest change. Drawing every box would hide them."""
        scores = match_scores(expected, actual)
        is_reported = scores.max(axis=1) > PredictOptions.confidence
        score_changes = np.ptp(scores, axis=1) * is_reported
        max_change = score_changes.max(initial=0)
        largest = np.argsort(-score_changes, kind="stable")[:MAX_DISPLAYED_PREDICTIONS]
        index_pairs = match_boxes(expected, actual)[largest[score_changes[largest] > max_change / 2]]
        return PredictionDiff(
            float(max_change),
            select_predictions(expected, index_pairs[:, 0]),
            select_predictions(actual, index_pairs[:, 1]),
        )

    def annotate_thumbnail(self, thumbnail: Image.Image, result: Detections, scale: float) -> Image.Image:
        scaled = replace(result, xyxy=result.xyxy * np.float32(scale))
        return Image.fromarray(annotate_image(np.array(thumbnail), scaled))


def decode_head(outputs: Sequence[Tensor], head: Head) -> Tensor:
    """Decode a detection head to (batch, boxes, 5 + classes): cx, cy, width, height, objectness, class probabilities.

    Coordinates are in input pixels. A head without objectness gets a constant 1. A `DecodedBoxHead` keeps its box
    format and any class index.
    """
    return _HEAD_DECODERS[type(head)](outputs, head)


def _standardize_decoded_boxes(outputs: Sequence[Tensor], head: DecodedBoxHead) -> Tensor:
    rows = outputs[0].mT if head.boxes_last else outputs[0]
    if head.objectness:
        return rows
    return torch.cat([rows[..., :4], torch.ones_like(rows[..., :1]), rows[..., 4:]], dim=2)


def _convert_boxes(rows: Tensor, layout: HeadLayout) -> Tensor:
    """Convert the boxes of `rows` from `layout.box_format` to cx, cy, width and height in input pixels."""
    if layout.box_format in (None, BoxFormat.CXCYWH) and not layout.box_scale:
        return rows
    boxes = rows[..., [1, 0, 3, 2]] if layout.box_format is BoxFormat.YXYX else rows[..., :4]
    boxes = boxes.float()
    if layout.box_scale:
        boxes = boxes * boxes.new_tensor(layout.box_scale * 2)
    if layout.priors is not None:
        cells, strides = boxes.new_tensor(layout.priors[:, :2]), boxes.new_tensor(layout.priors[:, 2:3])
        boxes = torch.cat([boxes[..., :2] + cells, boxes[..., 2:].clamp(max=MAX_LOG_SIZE).exp()], dim=2) * strides
    elif layout.box_format is not BoxFormat.CXCYWH:
        boxes = ops.box_convert(boxes, "xywh" if layout.box_format is BoxFormat.XYWH else "xyxy", "cxcywh")
    return torch.cat([boxes, rows[..., 4:]], dim=2)


def _convert_class_indices(rows: Tensor, layout: HeadLayout) -> Tensor:
    """Expand a score and a class index to a score for each class."""
    if not layout.class_index:
        return rows
    is_class = rows[..., 6:].round() == torch.arange(layout.class_count, device=rows.device)
    return torch.cat([rows[..., :5], rows[..., 5:6] * is_class], dim=2)


def _decode_anchor_head(outputs: Sequence[Tensor], head: AnchorHead) -> Tensor:
    decoded_levels = []
    for level, output in zip(head.levels, outputs, strict=True):
        rows = torch.unflatten(output, 3, (len(level.anchors), -1)).sigmoid()
        cell_coordinates = _create_cell_coordinates(rows)[:, :, None]
        # Split and concatenate: the ONNX exporter would turn in-place writes into slow scatter nodes.
        centers, sizes, scores = torch.split(rows, [2, 2, rows.shape[4] - 4], dim=4)
        centers = (centers * 2 + (cell_coordinates - 0.5)) * level.stride
        sizes = (sizes * 2) ** 2 * torch.tensor(level.anchors, device=output.device)
        decoded_levels.append(torch.cat([centers, sizes, scores], dim=4).flatten(1, 3))
    return torch.cat(decoded_levels, dim=1)


def _decode_dfl_head(outputs: Sequence[Tensor], head: DflHead) -> Tensor:
    decoded_levels, box_channel_count = [], 4 * head.reg_max
    for stride, output in zip(head.strides, outputs, strict=True):
        grid = output.permute(0, 2, 3, 1)
        bin_probabilities = torch.unflatten(grid[..., :box_channel_count], 3, (4, head.reg_max)).softmax(4)
        distances = (bin_probabilities * torch.arange(head.reg_max, device=grid.device)).sum(4)
        left_top, right_bottom = distances.chunk(2, dim=3)
        centers = _create_cell_coordinates(grid) + 0.5 + (right_bottom - left_top) / 2
        boxes = torch.cat([centers, left_top + right_bottom], dim=3) * stride
        objectness, class_probabilities = torch.ones_like(boxes[..., :1]), grid[..., box_channel_count:].sigmoid()
        decoded_levels.append(torch.cat([boxes, objectness, class_probabilities], dim=3).flatten(1, 2))
    return torch.cat(decoded_levels, dim=1)


_HEAD_DECODERS: dict[type[Head], Callable[[Sequence[Tensor], Any], Tensor]] = {
    AnchorHead: _decode_anchor_head,
    DflHead: _decode_dfl_head,
    DecodedBoxHead: _standardize_decoded_boxes,
}


def _create_cell_coordinates(grid: Tensor) -> Tensor:
    """Return each cell's (x, y), shaped (height, width, 2), for a `grid` shaped (batch, height, width, ...)."""
    y, x = (torch.arange(length, device=grid.device) for length in grid.shape[1:3])
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2)


def _apply_nms(
    rows: Tensor, transform: ResizeTransform, options: PredictOptions, labels: tuple[str, ...]
) -> Detections:
    """Threshold one image's rows from `decode_head`, run NMS, and map the boxes to the original image."""
    if not rows[:, 4].isfinite().all():
        raise NonFiniteError
    rows = rows[rows[:, 4] > options.confidence]
    scores = rows[:, 5:] * rows[:, 4:5]
    is_candidate = scores > options.confidence
    if not options.multi_label:
        is_candidate &= nn.functional.one_hot(scores.argmax(1), scores.shape[1]).bool()
    row_indices, class_id = is_candidate.nonzero(as_tuple=True)
    confidence, order = scores[row_indices, class_id].topk(min(len(row_indices), MAX_CANDIDATES))
    xyxy, class_id = ops.box_convert(rows[row_indices[order], :4], "cxcywh", "xyxy"), class_id[order]
    nms_indices = ops.batched_nms(xyxy, confidence, class_id, options.iou)[: options.max_detections]
    boxes, box_scores, box_classes = (tensor[nms_indices].cpu().numpy() for tensor in (xyxy, confidence, class_id))
    return Detections(box_scores, box_classes, labels, transform.to_original(boxes), len(row_indices))

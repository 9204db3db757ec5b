"""Determining the layout and the box format of a detector's single output. Neither is ever assumed."""

import logging
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from trtship.bundle import DecodedBoxHead, InputSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import ExportError, parse_choice
from trtship.export.heads.box_evidence import BoxHypothesis, SampleOutputs
from trtship.export.options import ExportOptions
from trtship.types import Float32Array

log = logging.getLogger(__name__)

_YOLOX_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (8, 16, 32, 64, 128), (16, 32), (8, 16))
_MAX_FINAL_BOXES = 1000  # a head with more rows is dense, and needs NMS
_GRID_OFFSET_MARGIN = 3  # the grid test excludes a format whose offset is this many times the smallest
_FORMAT_DESCRIPTIONS = {
    BoxFormat.CXCYWH: "centre x, centre y, width, height",
    BoxFormat.XYXY: "left, top, right, bottom",
    BoxFormat.XYWH: "left, top, width, height",
    BoxFormat.YXYX: "top, left, bottom, right",
    BoxFormat.YOLOX: "undecoded grid offsets and log sizes",
}


def infer_decoded_box_head(
    samples: SampleOutputs,
    labels: Sequence[str],
    options: ExportOptions,
    metadata: Mapping[str, str],
    family_format: BoxFormat | None = None,
) -> DecodedBoxHead:
    """Return the head that describes `samples`. `family_format` is that of a recognised model family.

    Raises:
        ExportError: The output does not match `labels`, contradicts `options.box_format`, or is ambiguous.
    """
    is_ultralytics_export = "stride" in metadata and "task" in metadata
    if is_ultralytics_export and metadata["task"] != "detect":
        raise ExportError(
            f"The model's metadata has task={metadata['task']!r}; --task detect expects task='detect'.",
            remedy="Pass --task raw.",
        )
    has_final_boxes = _declares_final_boxes(metadata)
    head = _infer_row_layout(samples.values, len(labels), options.boxes_last, has_final_boxes)
    if head.class_index and (has_final_boxes or is_ultralytics_export):
        family_format = BoxFormat.XYXY
    heads = [replace(head, box_format=box_format) for box_format in BoxFormat if box_format is not BoxFormat.YOLOX]
    if strides := _find_yolox_strides(head.boxes, samples.input_spec):
        heads.append(replace(head, box_format=BoxFormat.YOLOX, strides=strides))
    hypotheses = {candidate.box_format: BoxHypothesis(candidate, labels, samples) for candidate in heads}
    if options.box_format is None:
        box_format, origin = _select_format(hypotheses, family_format)
    else:
        box_format, origin = parse_choice(BoxFormat, options.box_format), "--box-format"
        _check_requested_format(box_format, hypotheses, samples.input_spec)
    head = hypotheses[box_format].head
    if head.class_index and len(labels) == 2 and box_format is BoxFormat.CXCYWH and not has_final_boxes:
        # Beside centre-size boxes, a column of zeros is the score of a class that the samples do not contain.
        head = replace(head, class_index=bool(samples.values.take(5, axis=1 if head.boxes_last else 2).any()))
    if head.class_index:
        is_dense = head.boxes > _MAX_FINAL_BOXES or any(other.grid_offset < math.inf for other in hypotheses.values())
        head = replace(head, nms=not has_final_boxes and (is_dense or hypotheses[box_format].has_duplicates()))
    log.info(
        "Box format: %s (from %s), with %s; NMS is %s",
        box_format,
        origin,
        "a score and a class index" if head.class_index else "a score for each class",
        "applied" if head.nms else "not applied, since the model's boxes are final",
    )
    return head


def _declares_final_boxes(metadata: Mapping[str, str]) -> bool:
    """Whether Ultralytics' metadata says that the model is NMS-free, or was exported with `nms=True`."""
    flags = (metadata.get(key, "").lower() for key in ("end2end", "nms"))
    return "true" in flags or bool(re.search(r"""["']nms["']: *true""", metadata.get("args", ""), re.IGNORECASE))


def _infer_row_layout(
    output: Float32Array, class_count: int, boxes_last: bool | None, has_final_boxes: bool
) -> DecodedBoxHead:
    """Infer which axis of `output` indexes the boxes, and what follows a box's four values."""
    _, row_count, column_count = output.shape
    candidates = []
    for is_boxes_last, rows in ((True, output.mT), (False, output)):
        _, box_count, value_count = rows.shape
        if boxes_last not in (None, is_boxes_last):
            continue
        if value_count == 6 and _has_class_indices(rows, class_count, has_final_boxes):
            candidates.append(DecodedBoxHead(box_count, is_boxes_last, objectness=False, class_index=True))
        elif value_count - class_count in (4, 5):
            candidates.append(DecodedBoxHead(box_count, is_boxes_last, value_count == 5 + class_count))
    if not candidates:
        raise ExportError(
            f"The model's output is {row_count}x{column_count} per image; with {class_count} labels, expected "
            f"{class_count + 4} values per box, {class_count + 5} with objectness, or 6 that end in a score and a "
            "class index.",
            remedy="Check --labels.",
        )
    if len(candidates) > 1:
        raise ExportError(
            f"The box axis of the {row_count}x{column_count} output is ambiguous.",
            remedy="Pass --boxes-last or --boxes-first.",
        )
    (head,) = candidates
    _check_scores(output.mT if head.boxes_last else output, head, class_count)
    return head


def _has_class_indices(rows: Float32Array, class_count: int, has_final_boxes: bool) -> bool:
    """Whether the last of six values is a class index. A probability is not an integer in every row."""
    last_values = rows[..., 5]
    is_saturated_score = class_count == 1 and (last_values == 1).all()  # an objectness, then the only class's score
    is_one_hot = class_count == 2 and last_values.any() and not rows[..., 4][last_values > 0].any()
    return _are_integers(last_values) and (has_final_boxes or not (is_saturated_score or is_one_hot))


def _are_integers(values: Float32Array) -> bool:
    return bool((values == np.rint(values)).all())


def _check_scores(rows: Float32Array, head: DecodedBoxHead, class_count: int) -> None:
    scores = rows[..., 4:]
    if head.class_index:
        rows = rows[(rows[..., 4:] != -1).all(axis=2)]  # some NMS operators pad their output with -1
        scores, indices = rows[:, 4], rows[rows[:, 4] > 0, 5]
        if ((indices < 0) | (indices >= class_count)).any():
            raise ExportError(
                f"The model's class indices are from {indices.min():.0f} to {indices.max():.0f}; with {class_count} "
                f"labels, expected 0 to {class_count - 1}.",
                remedy="Pass --labels with one name for each index, starting at 0.",
            )
    elif scores.shape[2] == class_count == 2 and _are_integers(scores[..., 0]) and (scores[..., 1] % 1).all():
        raise ExportError(
            "Each box is followed by a class index and then a score; expected the score first.",
            remedy="Swap the two columns in the model, or pass --task raw.",
        )
    if scores.size and (scores.min() < 0 or scores.max() > 1):
        raise ExportError(
            f"The model's scores must be from 0 to 1, got {scores.min():.3g} to {scores.max():.3g}.",
            remedy="Apply a sigmoid to them in forward().",
        )


def _find_yolox_strides(box_count: int, input_spec: InputSpec) -> tuple[int, ...]:
    """Return the strides whose grids have `box_count` cells in total, or () if there are none."""
    height, width = input_spec.height, input_spec.width
    for strides in _YOLOX_STRIDES:
        cell_count = sum((height // stride) * (width // stride) for stride in strides)
        if cell_count == box_count and height % strides[-1] == width % strides[-1] == 0:
            return strides
    return ()


def _find_supported_format(hypotheses: Mapping[BoxFormat, BoxHypothesis]) -> BoxFormat | None:
    """Return the only plausible format that the mirror test supports, or failing that the grid test."""
    plausible = [hypothesis for hypothesis in hypotheses.values() if hypothesis.is_plausible()]
    supported = [hypothesis for hypothesis in plausible if hypothesis.is_mirror_equivariant()]
    if not supported:
        on_grid = [hypothesis for hypothesis in plausible if hypothesis.grid_offset < math.inf]
        max_offset = _GRID_OFFSET_MARGIN * min((hypothesis.grid_offset for hypothesis in on_grid), default=0)
        supported = [hypothesis for hypothesis in on_grid if hypothesis.grid_offset <= max_offset]
    return supported[0].head.box_format if len(supported) == 1 else None


def _select_format(
    hypotheses: Mapping[BoxFormat, BoxHypothesis], family_format: BoxFormat | None
) -> tuple[BoxFormat, str]:
    """Return the format and its origin, for the log."""
    supported_format = _find_supported_format(hypotheses)
    plausible = [box_format for box_format, hypothesis in hypotheses.items() if hypothesis.is_plausible()]
    if family_format and family_format in plausible and supported_format in (None, family_format):
        return family_format, "the model's source"
    if supported_format or len(plausible) == 1:
        return supported_format or plausible[0], "the outputs on the sample images"
    raise ExportError(
        f"The model's source records no usable box format, and its outputs on the sample images fit "
        f"{', '.join(plausible) or 'no supported format'}; expected exactly one.",
        remedy=_format_remedy(plausible or list(hypotheses)),
    )


def _check_requested_format(
    box_format: BoxFormat, hypotheses: Mapping[BoxFormat, BoxHypothesis], input_spec: InputSpec
) -> None:
    plausible = [other for other, hypothesis in hypotheses.items() if other != box_format and hypothesis.is_plausible()]
    if box_format not in hypotheses:
        box_count = next(iter(hypotheses.values())).head.boxes
        raise ExportError(
            f"--box-format {box_format} expects one row for each cell of the {input_spec.height}x{input_spec.width} "
            f"input at strides such as {_YOLOX_STRIDES[0]}, got {box_count} rows.",
            remedy=_format_remedy(plausible or list(hypotheses)),
        )
    if hypotheses[box_format].is_mirror_equivariant():
        return
    equivariant = [other for other in plausible if hypotheses[other].is_mirror_equivariant()]
    if equivariant or (plausible and hypotheses[box_format].is_contradicted()):
        raise ExportError(
            f"--box-format {box_format} contradicts the model's detections on the sample images, which fit "
            f"{', '.join(equivariant or plausible)}.",
            remedy=_format_remedy(equivariant or plausible),
        )


def _format_remedy(box_formats: Sequence[BoxFormat]) -> str:
    choices = (
        f"{box_format} ({_FORMAT_DESCRIPTIONS[box_format.pixel_format]}{', from 0 to 1' * box_format.is_normalized})"
        for box_format in box_formats
    )
    return f"Pass --box-format with the model's format: {' or '.join(choices)}."

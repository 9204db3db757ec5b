"""Draws results on images. Each drawable result type has one entry in `_ANNOTATORS`."""

import colorsys
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import cv2
import numpy as np
from PIL import Image

from trtship.batch.discovery import BatchInput
from trtship.bundle import Task
from trtship.runtime.imaging.images import Pixels, load_rgb_image
from trtship.runtime.results import Classes, Detections, Result, ScoredResult

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_MAX_JPEG_DIMENSION = 65_500  # libjpeg's encoder limit


class _LabelRenderer:
    """Draws labels on `pixels`, with a font size and line thickness proportional to the image size."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels
        self._font_scale = max(max(pixels.shape[:2]) / 1200, 0.4)
        self.thickness = max(round(1.5 * self._font_scale), 1)
        (_, self._ascent), descent = cv2.getTextSize("Ag", _FONT, self._font_scale, self.thickness)
        self.line_height = self._ascent + descent + 2 * self.thickness

    def draw_label(self, text: str, colour: list[int], left: int, top: int) -> None:
        """Draw `text` on a `colour` background. The position is clamped to the top, left and right image edges."""
        (width, _), _ = cv2.getTextSize(text, _FONT, self._font_scale, self.thickness)
        left, top = max(min(left, self._pixels.shape[1] - width), 0), max(top, 0)
        cv2.rectangle(self._pixels, (left, top), (left + width, top + self.line_height), colour, cv2.FILLED)
        origin = (left, top + self._ascent + self.thickness)
        cv2.putText(self._pixels, text, origin, _FONT, self._font_scale, (0, 0, 0), self.thickness, cv2.LINE_AA)


def _get_class_colour(class_id: int) -> list[int]:
    """Return a light colour for black text. A golden-ratio hue step separates consecutive class IDs."""
    return [round(255 * component) for component in colorsys.hsv_to_rgb(class_id * 0.618 % 1, 0.6, 1)]


def _list_labels(result: ScoredResult) -> list[tuple[int, str, list[int]]]:
    """Return (index, text, colour) in increasing confidence, so that the most confident label is drawn on top."""
    return [
        (index, f"{label} {result.confidence[index]:.2f}", _get_class_colour(int(result.class_id[index])))
        for index, label in reversed(list(enumerate(result.labels)))
    ]


def _draw_classes(pixels: Pixels, result: Classes) -> None:
    renderer = _LabelRenderer(pixels)
    for index, text, colour in _list_labels(result):
        renderer.draw_label(text, colour, 0, index * renderer.line_height)


def _draw_detections(pixels: Pixels, result: Detections) -> None:
    renderer = _LabelRenderer(pixels)
    for index, text, colour in _list_labels(result):
        x1, y1, x2, y2 = result.xyxy[index].round().astype(int).tolist()
        cv2.rectangle(pixels, (x1, y1), (x2, y2), colour, 2 * renderer.thickness)
        renderer.draw_label(text, colour, x1, y1 - renderer.line_height)


@dataclass(frozen=True)
class _Annotator:
    tasks: tuple[Task, ...]  # the tasks whose models return the result type
    draw_result: Callable[[Pixels, Any], None]


_ANNOTATORS: dict[type[Result], _Annotator] = {
    Classes: _Annotator((Task.CLASSIFY, Task.MULTI_LABEL), _draw_classes),
    Detections: _Annotator((Task.DETECT,), _draw_detections),
}


def can_annotate_task(task: Task) -> bool:
    return any(task in annotator.tasks for annotator in _ANNOTATORS.values())


def annotate_image(pixels: Pixels, result: Result) -> Pixels:
    """Draw `result` on `pixels` in place, and return `pixels`. The result's task must pass `can_annotate_task`."""
    _ANNOTATORS[type(result)].draw_result(pixels, result)
    return pixels


def save_annotated_image(output_directory: Path, row_number: int, batch_input: BatchInput, result: Result) -> None:
    """Save the annotated image as a JPEG. `row_number` prefixes its name, since archive members may share a name."""
    stem = re.sub(r"[^\w-]+", "_", PurePosixPath(batch_input.source.rpartition("!")[2]).stem)[:48]
    image = Image.fromarray(annotate_image(np.array(load_rgb_image(batch_input.image)), result))
    image.thumbnail((_MAX_JPEG_DIMENSION, _MAX_JPEG_DIMENSION))
    image.save(output_directory / f"{row_number:06}-{stem}.jpg", quality=90)

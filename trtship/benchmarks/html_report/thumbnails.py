"""Annotated thumbnails, embedded in the report as data URLs."""

import base64
import io
from pathlib import Path
from typing import Any

from PIL import Image

from trtship.benchmarks.tasks.base import BenchmarkTask
from trtship.runtime.imaging.images import decode_image
from trtship.runtime.results import ScoredResult

_MAX_THUMBNAIL_SIZE = (480, 480)


def create_thumbnail_url(task: BenchmarkTask[Any], path: Path, result: ScoredResult) -> str:
    """Return a JPEG data URL of the image at `path`, downscaled and annotated with `result`."""
    image = Image.fromarray(decode_image(path.read_bytes()))
    original_width = image.width
    image.thumbnail(_MAX_THUMBNAIL_SIZE)
    annotated = task.annotate_thumbnail(image, result, image.width / original_width)
    annotated.save(buffer := io.BytesIO(), "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"

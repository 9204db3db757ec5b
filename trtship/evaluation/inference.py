"""Prediction over a dataset, where a failure on any image is an error."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Protocol, Unpack

from trtship.errors import DatasetError
from trtship.progress import track_iteration
from trtship.runtime.imaging.images import ImageInput
from trtship.runtime.model import OptionOverrides
from trtship.runtime.results import Failure, PredictOptions, Result


class StreamingModel(Protocol):
    """The part of `Model` that evaluation needs."""

    def stream(
        self, images: Iterable[ImageInput], **options: Unpack[OptionOverrides]
    ) -> Iterator[Result | Failure]: ...


def predict_all(
    model: StreamingModel, image_paths: Sequence[Path], options: PredictOptions, progress_label: str
) -> Iterator[Result]:
    """Yield one result per image. Raises DatasetError if an image fails, since skipping it would bias the metrics."""
    results = track_iteration(model.stream(image_paths, **asdict(options)), progress_label, len(image_paths))
    for path, result in zip(image_paths, results, strict=True):
        if isinstance(result, Failure):
            raise DatasetError(f"Prediction failed for {path}. {result.message}")
        yield result

"""A cascade: a classifier that screens images for a detector. It is one pipeline, so each image is decoded once."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from trtship.bundle import Bundle, ModelSpec
from trtship.errors import OptionError
from trtship.runtime.imaging.decoding import DecodedImage
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.pipelines.interface import Pipeline, PreprocessedImage
from trtship.runtime.postprocess import get_postprocessor_type
from trtship.runtime.results import ALL_CLASSES, Classes, Detections, Outcome, PredictOptions, Screening
from trtship.types import StrPath

_SCREEN_OPTIONS = PredictOptions(top_k=ALL_CLASSES)


@dataclass(frozen=True)
class Screen:
    """The classifier stage of a cascade. Pass it to `load` as `screen`.

    An image reaches the detector only if the classifier's probabilities for `labels` sum to more than `threshold`.

    Attributes:
        bundle: The classifier's bundle directory, or an open `Bundle`.
        labels: One or more of the classifier's class names.
        threshold: The score, from 0 to 1, that an image must exceed.
    """

    bundle: StrPath | Bundle
    labels: str | Sequence[str]
    threshold: float = 0.1


def resolve_screen_classes(screen: Screen, classifier_spec: ModelSpec, detector_spec: ModelSpec) -> list[int]:
    """The class IDs of `screen.labels`. Raises OptionError if a task, a label or the threshold is invalid."""
    if [get_postprocessor_type(spec).result_type for spec in (classifier_spec, detector_spec)] != [Classes, Detections]:
        raise OptionError(
            "A cascade needs a detector with a classifier as its screen, "
            f"got a bundle with task={detector_spec.task} and a screen with task={classifier_spec.task}.",
            remedy="Pass the detector as the bundle, and the classifier as the screen.",
        )
    if not 0 <= screen.threshold <= 1:
        raise OptionError(
            f"The screen threshold must be a fraction from 0 to 1, got {screen.threshold}.",
            remedy=f"The default is {Screen.threshold}.",
        )
    labels = [screen.labels] if isinstance(screen.labels, str) else screen.labels
    for label in labels or [""]:
        if label not in classifier_spec.labels:
            suggestions = "; ".join(difflib.get_close_matches(label, classifier_spec.labels, 5, cutoff=0))
            reason = f"has no label {label!r}" if labels else "needs at least one label (--screen-label)"
            raise OptionError(f"The screen {reason}.", remedy=f"Its labels include: {suggestions}")
    return [class_id for class_id, label in enumerate(classifier_spec.labels) if label in labels]


class Cascade:
    """Runs `detector` on the images whose `screen` probabilities for `class_ids` sum to more than `threshold`.

    It owns both pipelines.
    """

    def __init__(
        self,
        screen: Pipeline,
        detector: Pipeline,
        class_ids: Sequence[int],
        threshold: float,
        detector_labels: tuple[str, ...],
    ) -> None:
        self._screen, self._detector = screen, detector
        self._class_ids, self._threshold, self._detector_labels = np.array(class_ids), threshold, detector_labels
        self.max_batch, self.max_concurrency = screen.max_batch, max(screen.max_concurrency, detector.max_concurrency)

    def allocate_pixels(self, size: int) -> tuple[Pixels, int]:
        return self._detector.allocate_pixels(size)

    def validate_device_image(self, image: DeviceImage) -> None:
        self._screen.validate_device_image(image)
        self._detector.validate_device_image(image)

    def prepare_image(self, decoded: DecodedImage) -> PreprocessedImage:
        """Preprocess for both networks now, so that a large decoded image is not held in the queue."""
        image = self._detector.prepare_image(decoded)
        if image.pinned_address and not image.resized:  # the screen shares the detector's pinned copy
            decoded = DecodedImage(image.pixels, decoded.size, image.pinned_address)
        image.screen_input = self._screen.prepare_image(decoded)
        return image

    def run_batch(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions, *, low_latency: bool = True
    ) -> list[Outcome]:
        screen_batch = [image.screen_input for image in batch if image.screen_input]
        screen_outcomes = self._screen.run_batch(screen_batch, _SCREEN_OPTIONS, low_latency=low_latency)
        outcomes = [self._apply_threshold(outcome) for outcome in screen_outcomes]
        passed_screenings = {
            index: outcome.screen
            for index, outcome in enumerate(outcomes)
            if isinstance(outcome, Detections) and outcome.screen and outcome.screen.passed
        }
        passed_indices, batch_size = list(passed_screenings), self._detector.max_batch
        for start in range(0, len(passed_indices), batch_size):
            indices = passed_indices[start : start + batch_size]
            detector_batch = [batch[index] for index in indices]
            detector_outcomes = self._detector.run_batch(detector_batch, options, low_latency=low_latency)
            for index, outcome in zip(indices, detector_outcomes, strict=True):
                screening = passed_screenings[index]
                outcomes[index] = replace(outcome, screen=screening) if isinstance(outcome, Detections) else outcome
        return outcomes

    def warm_up(self, options: PredictOptions) -> None:
        self._screen.warm_up(_SCREEN_OPTIONS)
        self._detector.warm_up(options)

    def close(self) -> None:
        self._screen.close()
        self._detector.close()

    def _apply_threshold(self, outcome: Outcome) -> Outcome:
        """Convert the classifier's result to empty Detections that carry its Screening. An error passes through."""
        if not isinstance(outcome, Classes):
            return outcome
        score = min(float(outcome.confidence[np.isin(outcome.class_id, self._class_ids)].sum()), 1.0)
        empty, screening = np.empty(0, np.float32), Screening(score, score > self._threshold)
        return Detections(empty, np.empty(0, np.intp), self._detector_labels, empty.reshape(0, 4), 0, screening)

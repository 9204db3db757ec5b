"""One model on several GPUs, as one pipeline."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

from trtship.errors import ImageError
from trtship.runtime.imaging.decoding import DecodedImage
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.pipelines.interface import Pipeline, PreprocessedImage
from trtship.runtime.results import Outcome, PredictOptions


class Replicas:
    """Sends each batch to the pipeline with the fewest running batches, so a faster GPU receives more of them.

    It owns `pipelines`, which must all use the same backend.
    """

    def __init__(self, pipelines: Sequence[Pipeline]) -> None:
        self._pipelines, self._running_counts = pipelines, [0] * len(pipelines)
        self._lock = threading.Lock()
        self.max_batch = min(pipeline.max_batch for pipeline in pipelines)
        self.max_concurrency = sum(pipeline.max_concurrency for pipeline in pipelines)

    def allocate_pixels(self, size: int) -> tuple[Pixels, int]:
        return self._pipelines[0].allocate_pixels(size)

    def validate_device_image(self, image: DeviceImage) -> None:
        raise ImageError(
            "bad_input",
            f"A model on {len(self._pipelines)} GPUs does not accept device arrays. Load one model for each GPU.",
        )

    def prepare_image(self, decoded: DecodedImage) -> PreprocessedImage:
        return self._pipelines[0].prepare_image(decoded)

    def run_batch(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions, *, low_latency: bool = True
    ) -> list[Outcome]:
        with self._lock:
            index = self._running_counts.index(min(self._running_counts))
            self._running_counts[index] += 1
        try:
            return self._pipelines[index].run_batch(batch, options, low_latency=low_latency)
        finally:
            with self._lock:
                self._running_counts[index] -= 1

    def warm_up(self, options: PredictOptions) -> None:
        for pipeline in self._pipelines:
            pipeline.warm_up(options)

    def close(self) -> None:
        with ExitStack() as stack:
            for pipeline in self._pipelines:
                stack.callback(pipeline.close)

"""A pipeline without a network, whose every step a scheduling test controls."""

import queue
import threading

from trtship.errors import BackendError
from trtship.runtime.results import PredictOptions
from trtship.runtime.scheduler import Scheduler

TIMEOUT_SECONDS = 30  # for operations that should complete immediately
DEFAULT_OPTIONS = PredictOptions()


class FakeImage(str):
    """A test double for PreprocessedImage."""

    nbytes = 0


class RecordingPipeline:
    """Records its batches. An image's result is (image, top_k). `run_batch` blocks while `unblocked` is cleared."""

    max_batch, max_concurrency = 4, 2

    def __init__(self):
        self.batches, self.unblocked, self.closed = queue.Queue(), threading.Event(), False
        self.unblocked.set()

    def run_batch(self, batch, options, *, low_latency=True):
        self.batches.put(batch)
        assert self.unblocked.wait(TIMEOUT_SECONDS) and not self.closed
        if "fault" in batch:
            raise BackendError("fault")
        return [(image, options.top_k) for image in batch]

    def close(self):
        self.closed = True


def create_scheduler(pipeline, max_decoders, max_wait):
    """A scheduler whose input images are functions. Preprocessing calls one, and wraps its result in a FakeImage."""
    return Scheduler(pipeline, lambda image, bgr: FakeImage(image()), max_decoders, max_wait)


def submit_images(scheduler, names, options=DEFAULT_OPTIONS):
    return [scheduler.submit_image(lambda name=name: name, False, options) for name in names]

"""`Model`, the inference API of a loaded bundle."""

import os
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Self, TypedDict, Unpack

import numpy as np
from PIL import Image

from trtship.bundle import InputSpec, ModelSpec
from trtship.errors import BackendError, ImageError, NonFiniteError, OptionError
from trtship.runtime.backends.execution_config import ExecutionConfig
from trtship.runtime.cpu import get_cpu_stream_count
from trtship.runtime.imaging.decoding import Decoder
from trtship.runtime.imaging.device_arrays import DeviceImage, to_device_image
from trtship.runtime.imaging.images import BytesLike, ImageInput, load_rgb_image
from trtship.runtime.pipelines.interface import Pipeline
from trtship.runtime.results import Failure, PredictOptions, Result
from trtship.runtime.scheduler import Listener, Request, Scheduler, create_closed_error
from trtship.runtime.streaming import OrderedPrefetcher, Outcomes

DEFAULT_MAX_WAIT = 0.002
_MIN_PREFETCH_COUNT = 16


class OptionOverrides(TypedDict, total=False):
    """The fields of `PredictOptions`, as optional keyword arguments."""

    confidence: float
    iou: float
    max_detections: int
    multi_label: bool
    top_k: int


class Model:
    """A loaded bundle. Create one with `trtship.load`.

    It is thread-safe, and batches images across threads and coroutines. Close it, or use it in a `with` block, to free
    its memory. It cannot be used in a process that was forked after it was loaded.

    Attributes:
        description: The model's `task`, `labels` and `preprocessing`.
        choice: The `backend`, `precision` and `device` in use. `choice.passed_over` lists the faster configurations
            that "auto" skipped, each with its reason.
        options: The default options of every prediction.
        pipeline: The backend's pipeline. It is internal, and may change between releases.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        spec: ModelSpec,
        config: ExecutionConfig,
        options: PredictOptions,
        *,
        screen_input_spec: InputSpec | None = None,
        max_wait: float = DEFAULT_MAX_WAIT,
    ) -> None:
        self.pipeline = pipeline
        self.description = spec
        self.choice = config
        self.options = options
        # In a cascade, a reduced JPEG decode must leave enough resolution for both networks.
        input_specs = [spec.preprocessing, *filter(None, [screen_input_spec])]
        decoder = Decoder([] if config.exact else input_specs, pipeline.allocate_pixels)
        # The scheduler must not refer to the model, or dropping the model would never close it.
        self.preprocess_input = partial(decoder.decode, pipeline.prepare_image)
        self._scheduler = Scheduler(pipeline, self.preprocess_input, get_cpu_stream_count(), max_wait)
        self._prefetch_count = max(
            _MIN_PREFETCH_COUNT, 2 * (get_cpu_stream_count() + pipeline.max_concurrency * pipeline.max_batch)
        )
        self._process_id = os.getpid()
        self._finalizer = weakref.finalize(self, _close_scheduler, self._scheduler, self._process_id)  # also at exit

    def predict(self, image: ImageInput, *, bgr: bool = False, **options: Unpack[OptionOverrides]) -> Result:
        """Run the model on one image.

        Args:
            image: A path, encoded bytes, a PIL image, or a uint8 array of shape (height, width[, channels]). The
                tensorrt backend also accepts an array with `__cuda_array_interface__`.
            bgr: Whether an array's channel order is BGR, as in OpenCV, instead of RGB.
            **options: Overrides of the defaults set by `load`: `confidence`, `iou`, `max_detections`, `multi_label`
                and `top_k`.

        Returns:
            `Classes` for a classifier, `Detections` for a detector, or `Tensors` for a raw model.

        Raises:
            ImageError: `image` cannot be read or decoded.
            NonFiniteError: The network's output contains NaN or infinity.
            OptionError: An option is invalid.
            BackendError: The model is closed, was loaded before a fork, or its backend failed.
        """
        resolved_options = self._resolve_options(options)
        return self._scheduler.run_image(self._validate_image(image, bgr), bgr, resolved_options)

    async def predict_async(
        self, image: ImageInput, *, bgr: bool = False, **options: Unpack[OptionOverrides]
    ) -> Result:
        """Run the model on one image without blocking the event loop.

        Args:
            image: A path, encoded bytes, a PIL image, or a uint8 array of shape (height, width[, channels]). The
                tensorrt backend also accepts an array with `__cuda_array_interface__`.
            bgr: Whether an array's channel order is BGR, as in OpenCV, instead of RGB.
            **options: Overrides of the defaults set by `load`: `confidence`, `iou`, `max_detections`, `multi_label`
                and `top_k`.

        Returns:
            `Classes` for a classifier, `Detections` for a detector, or `Tensors` for a raw model.

        Raises:
            ImageError: `image` cannot be read or decoded.
            NonFiniteError: The network's output contains NaN or infinity.
            OptionError: An option is invalid.
            BackendError: The model is closed, was loaded before a fork, or its backend failed.
        """
        import asyncio  # slow to import, and already imported by any caller of this method

        return await asyncio.wrap_future(self.submit(image, bgr=bgr, **options))

    def submit(self, image: ImageInput, *, bgr: bool = False, **options: Unpack[OptionOverrides]) -> Future[Result]:
        """Enqueue one image without blocking. The queue is unbounded, so the caller must limit its requests.

        Args:
            image: A path, encoded bytes, a PIL image, or a uint8 array of shape (height, width[, channels]). The
                tensorrt backend also accepts an array with `__cuda_array_interface__`.
            bgr: Whether an array's channel order is BGR, as in OpenCV, instead of RGB.
            **options: Overrides of the defaults set by `load`: `confidence`, `iou`, `max_detections`, `multi_label`
                and `top_k`.

        Returns:
            A future for the result of `predict`, or for its exception. It can be cancelled until decoding starts.

        Raises:
            ImageError: `image` is a device array that this model cannot read.
            OptionError: An option is invalid.
            BackendError: The model is closed, was loaded before a fork, or its backend failed.
        """
        resolved_options = self._resolve_options(options)
        return self._scheduler.submit_image(self._validate_image(image, bgr), bgr, resolved_options, owner=self)

    def predict_batch(
        self, images: Iterable[ImageInput], *, bgr: bool = False, **options: Unpack[OptionOverrides]
    ) -> list[Result]:
        """Run the model on any number of images, and stop at the first error.

        Args:
            images: An iterable of the inputs that `predict` accepts, or one 4-D array.
            bgr: Whether an array's channel order is BGR, as in OpenCV, instead of RGB.
            **options: Overrides of the defaults set by `load`: `confidence`, `iou`, `max_detections`, `multi_label`
                and `top_k`.

        Returns:
            One result for each image, in input order.

        Raises:
            ImageError: An image cannot be read or decoded.
            NonFiniteError: The network's output contains NaN or infinity.
            OptionError: `images` is a single image, or an option is invalid.
            BackendError: The model is closed, was loaded before a fork, or its backend failed.
        """
        resolved_options = self._resolve_options(options)
        if isinstance(images, list | tuple) and len(images) == 1:
            return [self._scheduler.run_image(self._validate_image(images[0], bgr), bgr, resolved_options)]
        results = []
        with closing(self._iterate_outcomes(images, bgr, resolved_options, same_thread=True)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, BaseException):
                    raise outcome
                results.append(outcome)
        return results

    def stream(
        self,
        images: Iterable[ImageInput | ImageError],
        *,
        bgr: bool = False,
        same_thread: bool = False,
        **options: Unpack[OptionOverrides],
    ) -> Iterator[Result | Failure]:
        """Run the model lazily on a sequence of images, with a bounded read-ahead. An invalid image does not stop it.

        Args:
            images: An iterable of the inputs that `predict` accepts, or one 4-D array. An iterator may overwrite or
                close an image once the next is requested. An `ImageError` item is yielded as a `Failure`.
            bgr: Whether an array's channel order is BGR, as in OpenCV, instead of RGB.
            same_thread: Read `images` on the calling thread, as an SQLite cursor requires. By default an iterator is
                read on a background thread, so that results are yielded while it blocks.
            **options: Overrides of the defaults set by `load`: `confidence`, `iou`, `max_detections`, `multi_label`
                and `top_k`.

        Yields:
            One item for each image, in input order: its result, or a `Failure` if the image is invalid or the network's
            output is not finite.

        Raises:
            OptionError: `images` is a single image, or an option is invalid.
            BackendError: The model is closed, was loaded before a fork, or its backend failed.
        """
        with closing(self._iterate_outcomes(images, bgr, self._resolve_options(options), same_thread)) as outcomes:
            for outcome in outcomes:
                yield _convert_to_failure(outcome) if isinstance(outcome, BaseException) else outcome
                self._check_process()

    def warm_up(self) -> None:
        """Compile for every input shape and batch size now, so that no prediction includes compilation time.

        Raises:
            BackendError: The model is closed, was loaded before a fork, or its backend failed.
        """
        self._scheduler.warm_up(self._resolve_options({}))

    def close(self) -> None:
        """Wait for the enqueued images, then free the threads and the memory. Further calls have no effect."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<trtship.Model: {self.description.task}, {self.choice}>"

    def _check_process(self) -> None:
        """Raise in a forked child, which would deadlock: it has no worker threads, and may inherit held locks."""
        if os.getpid() != self._process_id:
            raise BackendError("This model was loaded before a fork.", remedy="Call trtship.load in each process.")

    def _resolve_options(self, options: OptionOverrides) -> PredictOptions:
        """Check that the model is usable, and apply `options` to its defaults."""
        self._check_process()
        if not self._finalizer.alive:
            raise create_closed_error()
        return replace(self.options, **options) if options else self.options

    def _validate_image(self, image: object, bgr: bool) -> object:
        """Must run on the caller's thread, to synchronize the CUDA stream that may still be writing a device array."""
        if isinstance(image, ImageError):
            raise image
        if device_image := to_device_image(image, bgr=bgr):
            self.pipeline.validate_device_image(device_image)
        return device_image or image

    def _iterate_outcomes(
        self, images: Iterable[object], bgr: bool, options: PredictOptions, same_thread: bool
    ) -> Outcomes:
        if isinstance(images, str | BytesLike | os.PathLike) or getattr(images, "ndim", 4) != 4:
            dimensions = f" with ndim={images.ndim}" if hasattr(images, "ndim") else ""
            raise OptionError(
                f"images must be an iterable of images or a 4-D array, got {type(images).__name__}{dimensions}.",
                remedy="Use predict() for one image.",
            )
        materialized = isinstance(images, list | tuple) or hasattr(images, "ndim")
        start_request = partial(self._start_request, bgr, options, not materialized)
        prefetcher = OrderedPrefetcher(start_request, self._prefetch_count, self.pipeline.max_batch)
        return prefetcher.iterate_inline(images) if materialized or same_thread else prefetcher.iterate_threaded(images)

    def _start_request(
        self, bgr: bool, options: PredictOptions, borrowed: bool, image: object, listener: Listener
    ) -> tuple[Request, int]:
        """Enqueue `image`, and return its request and its size in bytes.

        `borrowed` means that the iterator may overwrite or close `image` when the next item is requested.
        """
        request = Request(image, bgr, options, listener)
        if type(image) is bytes:  # immutable, and the most frequent input
            self._scheduler.enqueue_request(request)
            return request, len(image)
        try:
            image = self._validate_image(image, bgr)
            if isinstance(image, Image.Image):  # Pillow loads lazily, which is not thread-safe
                image = load_rgb_image(image)
            if borrowed and isinstance(image, Image.Image | np.ndarray):
                image = image.copy()
            elif borrowed and isinstance(image, BytesLike):
                image = bytes(image)
        except ImageError as error:
            request.image, request.outcome = None, ImageError(error.kind, error.message)
            return request, 0
        request.image = image
        if borrowed and isinstance(image, DeviceImage):  # device memory is not copied, so wait for the result
            future = self._scheduler.submit_image(image, bgr, options)
            request.outcome = future.exception() or future.result()
        else:
            self._scheduler.enqueue_request(request)
        return request, _get_byte_count(image)


def get_outcome(future: Future[Result]) -> Result | Failure:
    """The result of `Model.submit`, with one image's error as a Failure. Any other error is raised."""
    error = future.exception()
    return _convert_to_failure(error) if error else future.result()


def _convert_to_failure(error: BaseException) -> Failure:
    if not isinstance(error, ImageError | NonFiniteError):
        raise error
    return Failure.from_error(error)


def _get_byte_count(image: object) -> int:
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    return len(image) if isinstance(image, bytes) else getattr(image, "nbytes", 0)


def _close_scheduler(scheduler: Scheduler, process_id: int) -> None:
    if os.getpid() == process_id:  # after a fork, the parent still owns the threads and the device memory
        scheduler.close()

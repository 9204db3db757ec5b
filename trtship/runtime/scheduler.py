"""The worker threads that all calls on a model share: they decode images, form batches and run them."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from trtship.errors import BackendError, ImageError
from trtship.runtime.cpu import release_freed_memory
from trtship.runtime.pipelines.interface import Pipeline, PreprocessedImage
from trtship.runtime.results import PredictOptions, Result

MAX_BATCH_BYTES = 64 << 20  # of host pixels. It bounds the pinned and device memory that large images take.
# An image of at most _TINY_FILE_BYTES encoded and _TINY_IMAGE_BYTES decoded takes less time to decode than a GIL switch
# between threads. After _TINY_RUN_LENGTH consecutive such images, decoding is limited to one thread.
_TINY_FILE_BYTES, _TINY_IMAGE_BYTES, _TINY_RUN_LENGTH = 4096, 16384, 32


def create_closed_error() -> BackendError:
    return BackendError("This model is closed.", remedy="Call trtship.load again.")


class Listener(Protocol):
    def should_start(self) -> bool:
        """Called once for each request, before it is decoded. Returns False if the request was cancelled."""

    def notify_completed(self, request: "Request") -> None:
        """Called once for each completed batch, with the last of this listener's requests in it."""


class Request:
    """One image. `outcome` is None until it completes."""

    __slots__ = ("bgr", "deadline", "image", "listener", "nbytes", "options", "outcome", "preprocessed")
    deadline: float
    nbytes: int
    preprocessed: PreprocessedImage

    def __init__(self, image: object, bgr: bool, options: PredictOptions, listener: Listener) -> None:
        self.image, self.bgr, self.options, self.listener = image, bgr, options, listener
        self.outcome: Result | BaseException | None = None


class _FutureListener:
    def __init__(self, owner: object) -> None:
        self.future, self._owner = Future[Result](), owner

    def should_start(self) -> bool:
        return self.future.set_running_or_notify_cancel()

    def notify_completed(self, request: Request) -> None:
        # The future's callback refers to `request`, which must not close a reference cycle through an exception.
        outcome, request.outcome = request.outcome, None
        assert outcome is not None
        if isinstance(outcome, BaseException):
            self.future.set_exception(outcome)
        else:
            self.future.set_result(outcome)


class Scheduler:
    """A worker runs a batch if one is due and the pipeline has a free slot, and otherwise decodes the next image.

    A batch is due when it is full, when its first image has waited `max_wait` seconds, or when no other image can
    join it. Waking a thread costs more than decoding a small image, so a worker is woken only for work that the
    running workers leave, and listeners are notified once for each batch. The scheduler owns `pipeline`.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        preprocess: Callable[[object, bool], PreprocessedImage],
        max_decoders: int,
        max_wait: float,
    ) -> None:
        self._pipeline, self._preprocess = pipeline, preprocess
        self._max_decoders, self._max_wait = max_decoders, max_wait
        self._max_batch, self._max_running = pipeline.max_batch, pipeline.max_concurrency
        # A thread that waits for a GPU uses no core. On a CPU, one spare thread covers the gaps between wake-ups.
        batched = pipeline.max_batch > 1
        self._max_workers = max_decoders + self._max_running if batched else max(max_decoders, self._max_running) + 1
        self._lock = threading.RLock()
        self._pending, self._ready = deque[Request](), deque[Request]()  # before and after decoding
        self._ready_bytes = self._tiny_count = 0
        self._decoding_count = self._running_count = 0  # of images and of batches
        self._workers: list[threading.Thread] = []
        self._idle_locks: list[threading.Lock] = []  # each idle worker blocks on its own lock
        self._waking_count = 0  # workers that were woken or started, and have not yet looked for work
        self._deadline_watched = False  # whether an idle worker will wake at the first ready image's deadline
        self._caller_ids: list[int] = []  # the identifiers of threads that are using the pipeline directly
        self._caller_removed = threading.Condition(self._lock)
        self._closed = False

    def enqueue_request(self, request: Request) -> None:
        """Never blocks: each caller bounds its own number of requests."""
        with self._lock:
            self._check_open()
            self._pending.append(request)
            if self._waking_count <= 0:  # otherwise the worker that is waking will wake the others
                self._wake_workers()

    def submit_image(self, image: object, bgr: bool, options: PredictOptions, owner: object = None) -> Future[Result]:
        """`enqueue_request` with a future. `owner` is kept alive until the image completes."""
        listener = _FutureListener(owner)
        request = Request(image, bgr, options, listener)
        listener.future.add_done_callback(lambda _: setattr(request, "image", None))  # frees a cancelled image at once
        self.enqueue_request(request)
        return listener.future

    def run_image(self, image: object, bgr: bool, options: PredictOptions) -> Result:
        """The result for one image. On an idle model it runs on the calling thread, which saves two wake-ups."""
        with self._lock:
            busy = self._count_active_tasks()
            if not busy:
                self._add_caller()
        if busy:
            return self.submit_image(image, bgr, options).result()
        try:
            batch = [self._preprocess(image, bgr)]
            (outcome,) = self._pipeline.run_batch(batch, options, low_latency=self._count_active_tasks() == 1)
        finally:
            self._remove_caller()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def warm_up(self, options: PredictOptions) -> None:
        with self._lock:
            self._add_caller()
        try:
            self._pipeline.warm_up(options)
        finally:
            self._remove_caller()

    def close(self) -> None:
        """Complete every enqueued request, then close the pipeline."""
        # The garbage collector or a signal handler may call this on a thread that it would have to wait for.
        if threading.current_thread() in self._workers or threading.get_ident() in self._caller_ids:
            threading.Thread(target=self.close).start()
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._wake_idle_workers(len(self._idle_locks))
            self._caller_removed.wait_for(lambda: not self._caller_ids)
        for worker in self._workers:
            worker.join()
        self._pipeline.close()
        release_freed_memory()

    def _check_open(self) -> None:
        if self._closed:
            raise create_closed_error()

    def _count_active_tasks(self) -> int:
        return (
            len(self._pending) + self._decoding_count + len(self._ready) + self._running_count + len(self._caller_ids)
        )

    def _add_caller(self) -> None:
        self._check_open()
        self._caller_ids.append(threading.get_ident())

    def _remove_caller(self) -> None:
        with self._lock:
            self._caller_ids.remove(threading.get_ident())
            if self._closed:
                self._caller_removed.notify_all()

    def _count_decodable_images(self) -> int:
        """The number of pending images whose decoding may start now."""
        if not self._pending or self._ready_bytes >= MAX_BATCH_BYTES:
            return 0
        free_decoders = (1 if self._tiny_count >= _TINY_RUN_LENGTH else self._max_decoders) - self._decoding_count
        if free_decoders <= 0:
            return 0
        return min(len(self._pending), free_decoders, max(free_decoders + self._max_batch - len(self._ready), 0))

    def _is_batch_due(self) -> bool:
        if not self._ready or self._running_count == self._max_running:
            return False
        full = len(self._ready) >= self._max_batch or self._ready_bytes >= MAX_BATCH_BYTES
        return full or not (self._decoding_count or self._pending) or time.monotonic() >= self._ready[0].deadline

    def _needs_deadline_watcher(self) -> bool:
        return bool(self._ready) and not self._deadline_watched and self._running_count < self._max_running

    def _wake_workers(self) -> None:
        """Wake or start one worker for each task that no worker has taken."""
        count = self._count_decodable_images() - self._waking_count
        count += self._needs_deadline_watcher() or self._is_batch_due()
        if count <= 0:
            return
        count -= self._wake_idle_workers(count)
        for _ in range(0 if self._closed else min(count, self._max_workers - len(self._workers))):
            worker = threading.Thread(target=self._run_worker, name="trtship", daemon=True)
            worker.start()
            self._workers.append(worker)
            self._waking_count += 1

    def _wake_idle_workers(self, count: int) -> int:
        count = min(count, len(self._idle_locks))
        for _ in range(count):
            self._idle_locks.pop().release()
            self._waking_count += 1  # last, so that Ctrl-C can only leave it too low, which costs a spare wake-up
        return count

    def _run_worker(self) -> None:
        wakeup = threading.Lock()
        wakeup.acquire()
        with self._lock:
            self._waking_count -= 1
            while self._pending or self._ready or not self._closed:
                if self._is_batch_due():
                    self._run_batch()
                elif self._count_decodable_images():
                    self._decode_next_image()
                else:
                    self._wait_for_work(wakeup)
            self._wake_idle_workers(len(self._idle_locks))

    # `_wait_for_work`, `_decode_next_image` and `_run_batch` are called with `_lock` held, and release it meanwhile.

    def _wait_for_work(self, wakeup: threading.Lock) -> None:
        watching = self._needs_deadline_watcher()
        timeout = max(self._ready[0].deadline - time.monotonic(), 0) if watching else -1
        self._deadline_watched |= watching
        self._idle_locks.insert(0 if watching else len(self._idle_locks), wakeup)
        self._lock.release()
        woken = wakeup.acquire(timeout=timeout)
        self._lock.acquire()
        if watching:
            self._deadline_watched = False
        if woken or wakeup.acquire(blocking=False):
            self._waking_count -= 1
        else:
            self._idle_locks.remove(wakeup)

    def _decode_next_image(self) -> None:
        request, decoded = self._pending.popleft(), False
        self._decoding_count += 1
        if not isinstance(request.image, bytes) or len(request.image) > _TINY_FILE_BYTES:
            self._tiny_count = 0
        self._wake_workers()
        self._lock.release()
        try:
            if request.listener.should_start():
                request.preprocessed, decoded = self._preprocess(request.image, request.bgr), True
            else:
                del request.listener
        except ImageError as error:
            # A copy has no traceback, which would keep the partly decoded image alive until a garbage collection.
            _complete_requests([request], [ImageError(error.kind, error.message)])
        except BaseException as error:
            _complete_requests([request], [error])
        finally:
            request.image = None
            self._lock.acquire()
        self._decoding_count -= 1
        if decoded:
            request.deadline, request.nbytes = time.monotonic() + self._max_wait, request.preprocessed.nbytes
            self._ready.append(request)
            self._ready_bytes += request.nbytes
            self._tiny_count = self._tiny_count + 1 if request.nbytes <= _TINY_IMAGE_BYTES else 0

    def _run_batch(self) -> None:
        batch = self._pop_batch()
        self._running_count += 1
        low_latency = len(batch) == self._count_active_tasks() == 1
        self._wake_workers()
        self._lock.release()
        outcomes: Sequence[Result | BaseException]
        try:
            images = [request.preprocessed for request in batch]
            outcomes = self._pipeline.run_batch(images, batch[0].options, low_latency=low_latency)
        except BaseException as error:
            outcomes = [error] * len(batch)
        del images
        for request in batch:
            del request.preprocessed
        with self._lock:  # before the listeners run, so that a caller's next image finds the model idle
            self._running_count -= 1
        try:
            _complete_requests(batch, outcomes)
        finally:
            del batch, request, outcomes  # dropping a listener may close the model, which must not hold `_lock`
            self._lock.acquire()

    def _pop_batch(self) -> list[Request]:
        """Remove the first ready requests that have the same options as the oldest."""
        batch, skipped = list[Request](), list[Request]()
        options, nbytes = self._ready[0].options, 0
        while self._ready and len(batch) < self._max_batch and nbytes < MAX_BATCH_BYTES:
            request = self._ready.popleft()
            if request.options is options or request.options == options:
                batch.append(request)
                nbytes += request.nbytes
            else:
                skipped.append(request)
        self._ready.extendleft(reversed(skipped))
        self._ready_bytes -= nbytes
        return batch


def _complete_requests(requests: Sequence[Request], outcomes: Sequence[Result | BaseException]) -> None:
    last_requests = {}
    for request, outcome in zip(requests, outcomes, strict=True):
        last_requests[request.listener] = request
        del request.listener  # breaks the reference cycle between the listener and the request
        request.outcome = outcome
    for listener, request in last_requests.items():
        listener.notify_completed(request)

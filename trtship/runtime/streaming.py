"""Results in input order, with a bounded number of images in flight."""

import contextvars
import queue
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator

from trtship.errors import TrtshipError
from trtship.runtime.results import Result
from trtship.runtime.scheduler import Listener, Request

MAX_BYTES_IN_FLIGHT = 256 << 20  # of the images as the caller passed them
_READER_JOIN_TIMEOUT = 0.2  # seconds for a cancelled reader to release its iterator

Outcomes = Generator[Result | BaseException, None, None]


class _AutoResetEvent:
    """An auto-reset event for one waiter, which rechecks its condition. It takes no lock, unlike threading.Event."""

    def __init__(self) -> None:
        self._tokens = queue.SimpleQueue[None]()

    def set(self) -> None:
        if self._tokens.empty():
            self._tokens.put(None)

    def wait(self) -> None:
        self._tokens.get()


class OrderedPrefetcher:
    """The requests of one stream that have started and not yet been yielded. It is their `Listener`.

    `start_request` starts one image, and returns its request and the bytes that the image holds. At most `capacity`
    images are in flight. A blocked reader thread resumes once `refill_count` more images fit.
    """

    def __init__(
        self, start_request: Callable[[object, Listener], tuple[Request, int]], capacity: int, refill_count: int
    ) -> None:
        self._start_request, self._capacity, self._resume_count = start_request, capacity, capacity - refill_count
        self._in_flight = deque[tuple[Request, int]]()
        self._bytes_started = self._bytes_yielded = 0  # each has one writer, so neither needs a lock
        self._outcome_ready, self._capacity_available = _AutoResetEvent(), _AutoResetEvent()
        self._input_ended = self._cancelled = False
        self._input_error: BaseException | None = None

    def should_start(self) -> bool:
        return not self._cancelled

    def notify_completed(self, request: Request) -> None:
        self._outcome_ready.set()

    def iterate_inline(self, images: Iterable[object]) -> Outcomes:
        """Read `images` on the calling thread. No outcome is yielded while `images` blocks."""
        in_flight, max_queued = self._in_flight, self._capacity - 1
        try:
            try:
                for image in images:
                    self._add_image(image)
                    while in_flight and (in_flight[0][0].outcome is not None or self._exceeds_limit(max_queued)):
                        yield self._pop_outcome()
            except Exception as error:
                self._input_error = error
            while in_flight:
                yield self._pop_outcome()
            if self._input_error:
                raise self._input_error
        finally:
            self._cancel_requests()

    def iterate_threaded(self, images: Iterable[object]) -> Outcomes:
        """Read `images` on a separate thread, so that outcomes are yielded while `images` blocks."""
        arguments = (self._read_images, iter(images))
        reader = threading.Thread(target=contextvars.copy_context().run, args=arguments, name="trtship", daemon=True)
        reader.start()
        try:
            while not self._input_ended or self._in_flight:
                if not self._in_flight:
                    self._outcome_ready.wait()
                    continue
                outcome = self._pop_outcome()
                if not self._exceeds_limit(self._resume_count):
                    self._capacity_available.set()
                yield outcome
            if self._input_error:
                raise self._input_error
        finally:
            self._cancel_requests()
            # The garbage collector may close this on any thread, or at interpreter exit, when joining is impossible.
            if reader is not threading.current_thread() and not sys.is_finalizing():
                reader.join(_READER_JOIN_TIMEOUT)

    def _read_images(self, images: Iterator[object]) -> None:
        try:
            for image in images:
                if not self._cancelled:
                    self._add_image(image)
                if self._exceeds_limit(self._capacity - 1):
                    while not self._cancelled and self._exceeds_limit(self._resume_count):
                        self._capacity_available.wait()
                if self._cancelled:
                    break
        except BaseException as error:
            if not isinstance(error, TrtshipError):
                error.add_note("stream() read `images` on a background thread. To disable that, pass same_thread=True.")
            self._input_error = error
        self._input_ended = True
        self._outcome_ready.set()

    def _exceeds_limit(self, count: int) -> bool:
        """Whether more than `count` images, or too many bytes, are in flight."""
        return len(self._in_flight) > count or self._bytes_started - self._bytes_yielded > MAX_BYTES_IN_FLIGHT

    def _add_image(self, image: object) -> None:
        request, nbytes = entry = self._start_request(image, self)
        self._bytes_started += nbytes
        self._in_flight.append(entry)
        if request.outcome is not None:  # `notify_completed` ran before the request was in `_in_flight`
            self._outcome_ready.set()

    def _pop_outcome(self) -> Result | BaseException:
        request, nbytes = self._in_flight[0]
        while request.outcome is None:
            self._outcome_ready.wait()
        self._in_flight.popleft()
        self._bytes_yielded += nbytes
        return request.outcome

    def _cancel_requests(self) -> None:
        self._cancelled = True
        self._in_flight.clear()
        self._capacity_available.set()

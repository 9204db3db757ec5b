"""Admission control: limits on in-flight images and request bytes, since the runtime's queue is unbounded."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.requests import Request

from trtship.serving.http.errors import HttpError
from trtship.serving.settings import ServerLimits

UPLOAD_TIMEOUT_SECONDS = 60


@dataclass
class QueueUsage:
    image_count: int = 0
    byte_count: int = 0


class AdmissionController:
    """Enforces `ServerLimits`. It is not thread-safe, so call it only from the event loop.

    Bytes are counted on receipt and not from Content-Length, so a stalled upload reserves no capacity in advance.
    """

    def __init__(self, limits: ServerLimits) -> None:
        self._limits, self.usage = limits, QueueUsage()

    @contextmanager
    def open_reservation(self) -> Iterator[QueueUsage]:
        """Yield one request's usage, which `read_body` and `reserve_images` add to. It is released on exit."""
        reservation = QueueUsage()
        try:
            yield reservation
        finally:
            self.usage.image_count -= reservation.image_count
            self.usage.byte_count -= reservation.byte_count

    async def read_body(self, request: Request, reservation: QueueUsage) -> bytes:
        """Read the request body, and add its size to `reservation`.

        Raises HttpError 413 or 503 if the body exceeds `max_body_bytes` or the queue's capacity, before reading if
        Content-Length shows it. Raises 415 for a compressed body, and 408 after `UPLOAD_TIMEOUT_SECONDS`.
        """
        content_length = int(request.headers.get("content-length", 0))
        if (encoding := request.headers.get("content-encoding", "identity")).lower() != "identity":
            message = f"Content-Encoding {encoding[:40]!r} is not supported. Send the body uncompressed."
            raise HttpError(415, "bad_request", message)
        self._check_body_size(content_length)
        self._check_capacity(1, content_length)
        chunks = []
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    self._check_body_size(reservation.byte_count + len(chunk))
                    self._reserve_capacity(reservation, 0, len(chunk))
                    chunks.append(chunk)
        except TimeoutError:
            message = f"The request body was not received within {UPLOAD_TIMEOUT_SECONDS} s. Retry the request."
            raise HttpError(408, "timeout", message) from None
        return b"".join(filter(None, chunks))  # without the empty last chunk, a single chunk is not copied

    def reserve_images(self, reservation: QueueUsage, image_count: int) -> None:
        """Raises HttpError 413 if `image_count` exceeds the queue's size, or 503 if it exceeds the free capacity."""
        self.check_image_count(image_count)
        self._reserve_capacity(reservation, image_count, 0)

    def check_image_count(self, image_count: int) -> None:
        """Raises HttpError 413 if `image_count` exceeds `max_queued_images`."""
        if image_count > (limit := self._limits.max_queued_images):
            message = f"The request exceeds the limit of {limit} images. Split it, or increase --max-queue."
            raise HttpError(413, "too_large", message)

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > self._limits.max_body_bytes:
            message = f"The request body exceeds {self._limits.max_body_mib} MiB. Reduce it, or increase --max-body."
            raise HttpError(413, "too_large", message)

    def _check_capacity(self, image_count: int, byte_count: int) -> None:
        if (
            self.usage.image_count + image_count > self._limits.max_queued_images
            or self.usage.byte_count + byte_count > self._limits.max_queued_bytes
        ):
            raise HttpError(503, "overloaded", "The request queue is full. Retry after 1 second.")

    def _reserve_capacity(self, reservation: QueueUsage, image_count: int, byte_count: int) -> None:
        self._check_capacity(image_count, byte_count)
        for usage in (reservation, self.usage):
            usage.image_count += image_count
            usage.byte_count += byte_count

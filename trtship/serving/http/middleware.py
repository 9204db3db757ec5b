"""ASGI middleware that checks access, converts exceptions to error responses, and records request metrics."""

import asyncio
import logging
import time
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trtship.errors import OptionError, TrtshipError
from trtship.serving.http.access import check_access
from trtship.serving.http.errors import HttpError
from trtship.serving.http.metrics import ServerMetrics
from trtship.serving.settings import ListenConfig

log = logging.getLogger(__name__)

_LINGER_SECONDS = 5
_STATUS_CLIENT_CLOSED_REQUEST = 499  # nginx's non-standard status code


class _AsgiChannel:
    """Wraps one request's `receive` and `send`, to record the response status and whether the body was fully read."""

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self.status, self._is_body_consumed = _STATUS_CLIENT_CLOSED_REQUEST, False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_body_consumed = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        await self._send(message)

    async def send_error(self, response: Response, request_headers: Headers) -> None:
        """Send `response` immediately, then discard the unread request body for up to `_LINGER_SECONDS`.

        Many clients read the response only after sending the entire body, and would get a TCP reset on an early close.
        """
        has_body = "transfer-encoding" in request_headers or request_headers.get("content-length", "0") != "0"
        if has_body and not self._is_body_consumed and (response.status_code != 503 or "expect" in request_headers):
            response.headers["Connection"] = "close"
        await self.send(
            {"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers}
        )
        await self.send({"type": "http.response.body", "body": response.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not self._is_body_consumed:
                    await self.receive()
        await self.send({"type": "http.response.body"})


class RequestMiddleware:
    def __init__(self, app: ASGIApp, listen_config: ListenConfig, metrics: ServerMetrics) -> None:
        self._app, self._listen_config, self._metrics = app, listen_config, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start_time, channel, headers = time.perf_counter(), _AsgiChannel(receive, send), Headers(scope=scope)
        error_response = None
        try:
            check_access(scope["path"], headers, self._listen_config.token, self._listen_config.host)
            await self._app(scope, channel.receive, channel.send)
        except ClientDisconnect:
            pass
        except Exception as error:
            error_response = _translate_error(error).to_response(scope["path"])
        if error_response:  # sent outside the `except` block, where the traceback would keep the request body alive
            await channel.send_error(error_response, headers)
        route = getattr(scope.get("route"), "name", "none")
        self._metrics.record_request(route, channel.status, time.perf_counter() - start_time)
        log.debug("%s %a %d", scope["method"], scope["path"], channel.status)


def _translate_error(error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, OptionError):
        return HttpError(400, "bad_option", str(error))
    log.error("A request failed: %s", error, exc_info=not isinstance(error, TrtshipError))
    return HttpError(500, "internal", "Internal server error. See the server's log for the cause.")

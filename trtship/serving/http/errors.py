"""HTTP error responses, and the status code of each per-image failure."""

from starlette.responses import JSONResponse, Response

from trtship.runtime.results import Failure

_HEADERS_BY_STATUS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_STATUS_BY_KIND = {"not_an_image": 415, "unsupported": 415, "too_large": 413, "not_finite": 500}


class HttpError(Exception):
    """Aborts a request. `RequestMiddleware` sends `kind` and the message to the client, with `status`."""

    def __init__(self, status: int, kind: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.kind, self.headers = status, kind, headers or _HEADERS_BY_STATUS.get(status)

    def to_response(self, path: str) -> Response:
        """Under /v2, `error` is a string, as the Open Inference Protocol requires. Elsewhere it is an object."""
        content = {"error": str(self)} if path.startswith("/v2") else Failure(self.kind, str(self)).to_dict()
        return JSONResponse(content, self.status, self.headers)


class BadRequestError(HttpError):
    def __init__(self, message: str) -> None:
        super().__init__(400, "bad_request", message)


def get_failure_status(failure: Failure) -> int:
    return _STATUS_BY_KIND.get(failure.kind, 422)

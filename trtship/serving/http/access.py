"""Access control: bearer token authentication, or Host and Origin checks on a server without a token."""

import hmac
import ipaddress
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from trtship.serving.http.errors import HttpError
from trtship.serving.settings import TOKEN_VARIABLE

# These expose no model or image data. Health probes send no token, and the web page must load to prompt for one.
_PUBLIC_PATHS = {"/", "/docs", "/openapi.json", "/health", "/ready", "/v2/health/live", "/v2/health/ready"}


def check_access(path: str, headers: Headers, token: str | None, listen_host: str) -> None:
    """Raises HttpError: 401 for an invalid token or, if `token` is None, 403 for a non-local Host or Origin."""
    if path in _PUBLIC_PATHS or path.startswith("/swagger/"):
        return
    if token:
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(credentials.strip().encode(), token.encode()):
            raise HttpError(401, "unauthorized", "Missing or invalid bearer token. Send: Authorization: Bearer TOKEN")
        return
    # Any web page can POST to loopback (CSRF), and can read the response through DNS rebinding.
    authority, origin = headers.get("host", "localhost"), headers.get("origin")
    if not _is_local(authority, listen_host) or (origin and origin.partition("://")[2] != authority):
        raise HttpError(
            403,
            "forbidden",
            "A server without a token accepts only same-origin requests whose Host is localhost. "
            f"Set {TOKEN_VARIABLE} on the server to accept others.",
        )


def _is_local(authority: str, listen_host: str) -> bool:
    with suppress(ValueError):
        hostname = urlsplit(f"//{authority}").hostname or ""
        return hostname in ("localhost", listen_host.lower()) or ipaddress.ip_address(hostname).is_loopback
    return False

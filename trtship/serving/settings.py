"""Server configuration: listen address, authentication, TLS, request limits and model name."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from trtship.errors import OptionError
from trtship.runtime.imaging.formats import MAX_BYTES

TOKEN_VARIABLE = "TRTSHIP_TOKEN"
TOKEN_REMEDY = f"Run: export {TOKEN_VARIABLE}=$(openssl rand -hex 32), or pass --token-file."


@dataclass(frozen=True)
class ListenConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    tls_certificate_path: Path | None = None
    tls_key_path: Path | None = None

    def __post_init__(self) -> None:
        if self.tls_key_path and not self.tls_certificate_path:
            raise OptionError("--tls-key requires a certificate.", remedy="Pass --tls-cert FILE.")


@dataclass(frozen=True)
class ServerLimits:
    max_body_mib: int = 64
    max_queued_images: int = 128  # counts images from receipt until their response is ready

    def __post_init__(self) -> None:
        if not 1 <= self.max_body_mib <= MAX_BYTES >> 20:
            raise OptionError(f"--max-body must be from 1 to {MAX_BYTES >> 20} MiB, got {self.max_body_mib}.")
        if self.max_queued_images < 1:
            raise OptionError(f"--max-queue must be at least 1, got {self.max_queued_images}.")

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mib << 20

    @property
    def max_queued_bytes(self) -> int:
        """The limit on the total body size of all in-flight requests."""
        return max(2 * self.max_body_bytes, MAX_BYTES)


def read_token(token_path: Path | None) -> str | None:
    """Read the bearer token from `token_path`, or else from $TRTSHIP_TOKEN. Returns None if neither is set.

    There is no flag for the token itself, because command-line arguments are visible to every local user.
    """
    text = token_path.read_text("utf-8-sig", "replace") if token_path else os.environ.get(TOKEN_VARIABLE)
    if text is None:
        return None
    if not re.fullmatch(r"[!-~]{16,}", text.strip()):
        raise OptionError(
            f"{token_path or TOKEN_VARIABLE} must contain a token of 16 or more ASCII characters, without spaces.",
            remedy=TOKEN_REMEDY,
        )
    return text.strip()


def resolve_model_name(bundle_path: str, requested_name: str | None) -> str:
    """Validate `requested_name`, or derive a name from `bundle_path` (`fire.bundle` becomes `fire`).

    The result needs no escaping in a URL, a file path or a Triton config.
    """
    if requested_name is None:
        # `Path.resolve` would replace a symlink's name with its target's.
        stem = Path(os.path.abspath(bundle_path)).name.removesuffix(".bundle")  # noqa: PTH100
        return re.sub(r"[^A-Za-z0-9_.-]+", "_", stem).strip("._-")[:100] or "model"
    if not re.fullmatch(r"\w[\w.-]{0,99}", requested_name, re.ASCII):
        raise OptionError(
            f"Invalid --name {requested_name!r}.",
            remedy="Use 1 to 100 letters, digits, dots, hyphens or underscores, with no leading dot or hyphen.",
        )
    return requested_name

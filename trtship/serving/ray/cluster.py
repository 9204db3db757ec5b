"""Connecting to a Ray cluster, or starting a local one.

Ray reads its environment variables at import time, so this module imports it only after setting them.
"""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trtship.errors import UnavailableError, summarize_exception
from trtship.extras import import_optional
from trtship.runtime.cache import get_cache_home

log = logging.getLogger(__name__)


@contextmanager
def connect_to_cluster() -> Iterator[None]:
    """Connect to $RAY_ADDRESS, or else to the cluster from a local `ray start`, or else start a single-node cluster.

    Raises UnavailableError if the connection fails.
    """
    temp_directory = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    is_running = Path(temp_directory, "ray/ray_current_cluster").exists()  # the address file that `ray start` writes
    address = os.environ.get("RAY_ADDRESS") or ("auto" if is_running else "local")
    with ExitStack() as stack:
        if address == "local":
            log.info("Starting a single-node Ray cluster on this machine.")
            stack.enter_context(use_private_environment())
        if not (verbose := log.isEnabledFor(logging.DEBUG)):
            os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # every Ray Data run logs a spurious error
        ray = import_optional("ray")
        try:
            level = logging.INFO if verbose else logging.ERROR
            ray.init(address, include_dashboard=False, logging_level=level, log_to_driver=verbose)
        except Exception as error:
            raise UnavailableError(
                f"Cannot connect to the Ray cluster at {address!r}: {summarize_exception(error)}.",
                remedy="Check RAY_ADDRESS and `ray status`, or set RAY_ADDRESS=local to start a single-node cluster.",
            ) from error
        stack.callback(ray.shutdown)
        yield


@contextmanager
def use_private_environment() -> Iterator[None]:
    """Make a Ray cluster started in this block listen on loopback, require a token, and send no usage stats."""
    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory() as home_directory:
        # Without this file, Ray queries the cloud providers' metadata endpoints, even with usage stats disabled.
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            XDG_CACHE_HOME=get_cache_home(),
            PYTHONUSERBASE=site.getuserbase(),
            HOME=home_directory,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite the name, this selects loopback on Linux too
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original_environment)

"""The server process: listening socket, TLS, signal handling and graceful shutdown."""

import asyncio
import errno
import ipaddress
import logging
import signal
import socket
import ssl

import uvicorn
import uvloop

from trtship.errors import OptionError
from trtship.runtime.loading import LoadConfig
from trtship.serving.http.admission import UPLOAD_TIMEOUT_SECONDS, AdmissionController
from trtship.serving.http.app import create_app
from trtship.serving.http.inference import InferenceHandler
from trtship.serving.http.metrics import ServerMetrics
from trtship.serving.http.model_manager import ModelManager
from trtship.serving.settings import TOKEN_REMEDY, ListenConfig, ServerLimits

log = logging.getLogger(__name__)

# Exceeds a load balancer's typical idle timeout of 60 s, so that it never reuses a connection as the server closes it.
_KEEP_ALIVE_SECONDS = 75


def run_server(load_config: LoadConfig, model_name: str, listen_config: ListenConfig, limits: ServerLimits) -> None:
    """Serve until SIGTERM or SIGINT, then drain the in-flight requests. SIGHUP reloads the bundle.

    Raises BackendError if the model fails a health check.
    """
    tls_context = _create_tls_context(listen_config)
    with _bind_socket(listen_config) as server_socket:  # before the model loads, so an invalid address fails fast
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        admission = AdmissionController(limits)
        metrics = ServerMetrics(admission.usage)
        manager = ModelManager(load_config, metrics)
        config = uvicorn.Config(
            create_app(InferenceHandler(model_name, manager, admission, metrics), listen_config),
            # httptools drops the body of a request with `Upgrade: h2c`, which Java sends, and has no header size limit.
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=UPLOAD_TIMEOUT_SECONDS,
            ssl_context_factory=(lambda *_: tls_context) if tls_context else None,
        )
        server = uvicorn.Server(config)
        # uvicorn re-raises these signals after draining, and their default handlers would then abort the process.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: setattr(server, "should_exit", True))
        signal.signal(signal.SIGHUP, lambda *_: manager.request_reload())
        server_socket.listen(config.backlog)
        host, port = server_socket.getsockname()[:2]
        url = f"{'https' if tls_context else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        log.info("Serving %s, version %s, at %s", model_name, manager.active.version, url)
        try:
            uvloop.run(_serve_requests(server, server_socket, manager))
        finally:
            manager.active.model.close()


async def _serve_requests(server: uvicorn.Server, server_socket: socket.socket, manager: ModelManager) -> None:
    monitor_task = asyncio.create_task(manager.monitor_model())
    monitor_task.add_done_callback(lambda _: setattr(server, "should_exit", True))
    await server.serve([server_socket])
    if not monitor_task.cancel():
        monitor_task.result()  # re-raises the exception that ended the task


def _bind_socket(config: ListenConfig) -> socket.socket:
    """Bind to `config.host`, preferring IPv4. Raises OptionError for a non-loopback address without a token."""
    host, port = config.host.strip("[]"), config.port
    try:
        address_infos = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError(
            f"Cannot resolve --host {host!r}.", remedy="Pass an address such as 0.0.0.0, without a port."
        ) from None
    family, _, protocol, _, address = min(address_infos, key=lambda info: info[0] != socket.AF_INET)
    if not (config.token or ipaddress.ip_address(address[0]).is_loopback):
        raise OptionError(f"--host {host} is not loopback, so it requires a bearer token.", remedy=TOKEN_REMEDY)
    server_socket = socket.socket(family, socket.SOCK_STREAM, protocol)
    try:
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server_socket.bind(address)
    except OSError as error:
        server_socket.close()
        remedy = "Pass a local address as --host." if error.errno == errno.EADDRNOTAVAIL else "Try another --port."
        raise OptionError(f"Cannot listen on {host}, port {port}: {error.strerror}.", remedy=remedy) from None
    return server_socket


def _create_tls_context(config: ListenConfig) -> ssl.SSLContext | None:
    if not config.tls_certificate_path:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(config.tls_certificate_path, config.tls_key_path, password="")
    except OSError as error:
        raise OptionError(
            f"Cannot load the TLS certificate {config.tls_certificate_path}: {error.strerror}.",
            remedy="Pass a PEM certificate as --tls-cert, and its unencrypted private key as --tls-key.",
        ) from None
    return context

"""Runs `trtship serve` in a subprocess with fault injection, and sends it HTTP requests."""

import http.client
import json
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

TIMEOUT_SECONDS = 60
ROOT = Path(__file__).parents[2]

_PAUSE_FILE, _FAULT_FILE, _BATCH_SIZES_FILE = "pause", "fault", "batch_sizes"


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"the predicate was still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.02)


def encode_multipart(*parts):
    """Return the body and headers of a form. Each part is a pair: Content-Disposition parameters, and content."""
    body = b"".join(b"--sep\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n" % part for part in parts)
    return body + b"--sep--\r\n", {"Content-Type": "multipart/form-data; boundary=sep"}


@dataclass
class BufferedResponse:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def from_response(cls, response):
        return cls(response.status, response.headers, response.read())

    @classmethod
    def from_socket(cls, connection):
        response = http.client.HTTPResponse(connection)
        response.begin()
        return cls.from_response(response)

    @property
    def json(self):
        return json.loads(self.body)


class ServerProcess:
    """`trtship serve *arguments` on a free loopback port.

    Inference blocks while `pause_path` exists, and raises while `fault_path` exists. The size of each batch is appended
    to `batch_sizes_path`.
    """

    def __init__(self, *arguments, max_batch=1, tls_context=None):
        self._control_directory, self._tls_context = tempfile.TemporaryDirectory(), tls_context
        directory = Path(self._control_directory.name)
        self.pause_path, self.fault_path = directory / _PAUSE_FILE, directory / _FAULT_FILE
        self.batch_sizes_path, self._log_path = directory / _BATCH_SIZES_FILE, directory / "log"
        command = [sys.executable, "-m", __name__, directory, max_batch, "serve", *arguments, "--port", 0]
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log_file, cwd=ROOT)
        wait_until(lambda: "Ready." in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.port = int(re.findall(r"https?://.*:(\d+)", self.log)[0])
        self.address = f"127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log_path.read_text()

    def send_request(self, path, body=None, headers=None):
        """Send a GET if `body` is None, and otherwise a POST."""
        if self._tls_context:
            connection = http.client.HTTPSConnection(self.address, timeout=TIMEOUT_SECONDS, context=self._tls_context)
        else:
            connection = http.client.HTTPConnection(self.address, timeout=TIMEOUT_SECONDS)
        with closing(connection):
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            return BufferedResponse.from_response(connection.getresponse())

    def start_upload(self, *headers, body=b""):
        """Send the headers of POST /predict, then `body`, which may be incomplete. Returns the open socket."""
        connection = socket.create_connection(("127.0.0.1", self.port), TIMEOUT_SECONDS)
        connection.sendall("\r\n".join(["POST /predict HTTP/1.1", "Host: localhost", *headers, "", ""]).encode() + body)
        return connection

    def read_metric(self, name):
        metrics_text = self.send_request("/metrics").body.decode()
        return float(re.findall(rf"^{re.escape(name)} (\S+)", metrics_text, re.MULTILINE)[0])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._control_directory.cleanup()


def main(control_directory, max_batch, *arguments):
    from trtship import cli
    from trtship.runtime.pipelines.host import HostPipeline

    original_init, original_run = HostPipeline.__init__, HostPipeline.run_batch

    def run_with_fault_injection(pipeline, images, *args, **kwargs):
        wait_until(lambda: not Path(control_directory, _PAUSE_FILE).exists())
        if Path(control_directory, _FAULT_FILE).exists():
            raise RuntimeError("an illegal memory access")
        with Path(control_directory, _BATCH_SIZES_FILE).open("a") as file:
            print(len(images), file=file)
        return original_run(pipeline, images, *args, **kwargs)

    HostPipeline.__init__ = lambda *args, **kwargs: original_init(*args, **kwargs, max_batch=int(max_batch))
    HostPipeline.run_batch = run_with_fault_injection
    cli.main(list(arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""An HTTP load generator on raw asyncio streams. It shares the server's cores, so its CPU cost must be minimal."""

import asyncio
import itertools
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

_CONTENT_LENGTH_PATTERN = re.compile(rb"\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class TimedResponse:
    request_index: int
    status: int  # 0 if the connection failed
    headers: bytes
    body: bytes
    latency_seconds: float


@dataclass
class LoadTestRun:
    responses: list[TimedResponse] = field(default_factory=list)
    wall_seconds: float = 0
    generator_cpu_seconds: float = 0


def encode_post_request(path: str, body: bytes, *headers: str) -> bytes:
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


class LoadGenerator:
    """Sends `requests` round-robin to `port` on loopback, over keep-alive connections."""

    def __init__(self, port: int, requests: Sequence[bytes]) -> None:
        self._port, self._requests = port, itertools.cycle(enumerate(requests))
        self._idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []
        self._run = LoadTestRun()

    async def run_closed_loop(self, client_count: int, request_count: int) -> LoadTestRun:
        """Send `request_count` requests in total. Each client waits for a response before its next request."""
        request_indices = iter(range(request_count))

        async def run_client() -> None:
            for _ in request_indices:
                await self._send_request()

        wall_start, cpu_start = time.perf_counter(), time.process_time()
        await asyncio.gather(*(run_client() for _ in range(client_count)))
        return self._finish_run(wall_start, cpu_start)

    async def run_open_loop(self, requests_per_second: float, duration_seconds: float) -> LoadTestRun:
        """Send requests at a fixed rate, regardless of how many are in flight."""
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        async with asyncio.TaskGroup() as tasks:
            for index in range(round(requests_per_second * duration_seconds)):
                await asyncio.sleep(wall_start + index / requests_per_second - time.perf_counter())
                tasks.create_task(self._send_request())
        return self._finish_run(wall_start, cpu_start)

    async def _send_request(self) -> None:
        (request_index, request), start_time = next(self._requests), time.perf_counter()
        try:
            if self._idle_connections:
                reader, writer = self._idle_connections.pop()
            else:
                reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            writer.write(request)
            headers = await reader.readuntil(b"\r\n\r\n")
            status = int(headers[9:12])
            body = await reader.readexactly(int(_CONTENT_LENGTH_PATTERN.findall(headers)[0]))
            self._idle_connections.append((reader, writer))
        except (OSError, asyncio.IncompleteReadError):
            status, headers, body = 0, b"", b""
        latency_seconds = time.perf_counter() - start_time
        self._run.responses.append(TimedResponse(request_index, status, headers, body, latency_seconds))

    def _finish_run(self, wall_start: float, cpu_start: float) -> LoadTestRun:
        run, self._run = self._run, LoadTestRun()
        run.wall_seconds, run.generator_cpu_seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
        while self._idle_connections:
            self._idle_connections.pop()[1].close()
        return run

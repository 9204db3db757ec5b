"""Compare `trtship serve` with `Model.stream` and other servers, then overload it. Prints Markdown tables."""

import argparse
import json
import os
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import uvloop

import trtship
from benchmarks.peers.serving.load_generator import LoadGenerator, LoadTestRun, encode_post_request
from benchmarks.peers.speed.jobs import MOSAICS, NO_TELEMETRY_ENVIRONMENT, prepare_job
from benchmarks.peers.speed.worker import SOURCE_IMAGE_SET, PeerJob
from trtship.runtime.cpu import get_usable_core_count
from trtship.runtime.results import format_json_line

_CLIENT_COUNT = 32
_STREAM_LABEL, _SERVE_LABEL = "trtship `stream`", "trtship `serve`"
_ROUND_SECONDS = 3  # the target duration of one round for `Model.stream`, which sets the images per round
_OVERLOAD_SECONDS = 30


def encode_raw_request(image: bytes) -> bytes:
    return encode_post_request("/predict", image)


def encode_multipart_request(image: bytes) -> bytes:
    part_headers = b'--e8a1c7\r\nContent-Disposition: form-data; name="image"; filename="-"\r\n\r\n'
    body = part_headers + image + b"\r\n--e8a1c7--\r\n"
    return encode_post_request("/predict", body, "Content-Type: multipart/form-data; boundary=e8a1c7")


def encode_kserve_request(image: bytes) -> bytes:
    tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "parameters": {"binary_data_size": len(image) + 4}}
    json_header = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    body = json_header + len(image).to_bytes(4, "little") + image
    return encode_post_request("/v2/models/m/infer", body, f"Inference-Header-Content-Length: {len(json_header)}")


class BenchmarkedServer:
    """Starts `command` with a free port for "{port}", and waits until it responds. `exit_stack` kills it."""

    def __init__(self, command: list[str], job: PeerJob, exit_stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as placeholder_socket:
            self.port = placeholder_socket.getsockname()[1]
        command = [argument.format(port=self.port) for argument in command]
        self.process = subprocess.Popen(
            command, stdout=sys.stderr, env=os.environ | NO_TELEMETRY_ENVIRONMENT, start_new_session=True
        )
        exit_stack.callback(os.killpg, self.process.pid, signal.SIGKILL)
        probes = [
            encode(job.read_images(SOURCE_IMAGE_SET)[0]) for encode in (encode_raw_request, encode_multipart_request)
        ]
        while not any(response.status == 200 for response in self.send_requests(probes, 1, 2).responses):
            if self.process.poll() is not None:
                sys.exit(f"The server exited with status {self.process.returncode} at startup: {' '.join(command)}")
            time.sleep(1)

    def send_requests(self, requests: list[bytes], client_count: int, request_count: int) -> LoadTestRun:
        return uvloop.run(LoadGenerator(self.port, requests).run_closed_loop(client_count, request_count))

    def read_memory_mib(self, field: str) -> int:
        """Read `field`, such as VmRSS, from the process's /proc/PID/status."""
        return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0]) >> 10


def compute_adjusted_throughput(runs: list[LoadTestRun]) -> float:
    """Images per second, after subtracting the load generator's CPU time per core from the wall time."""
    assert all(response.status == 200 for run in runs for response in run.responses)
    seconds = sum(run.wall_seconds - run.generator_cpu_seconds / get_usable_core_count() for run in runs)
    return sum(len(run.responses) for run in runs) / seconds


def compare_servers(
    model: trtship.Model,
    trtship_server: BenchmarkedServer,
    peer_servers: dict[str, BenchmarkedServer],
    job: PeerJob,
    round_count: int,
) -> dict[str, float]:
    """Print one table per image set, from interleaved rounds. Returns `trtship_server`'s throughput on each set."""
    endpoints = {
        _SERVE_LABEL: (trtship_server, encode_raw_request),
        f"{_SERVE_LABEL}, multipart": (trtship_server, encode_multipart_request),
        f"{_SERVE_LABEL}, KServe v2": (trtship_server, encode_kserve_request),
    }
    for label, server in peer_servers.items():
        endpoints[label] = (server, encode_multipart_request if label == "LitServe" else encode_raw_request)
    throughputs = {}
    for set_name in (SOURCE_IMAGE_SET, *MOSAICS):
        images, stream_rates, runs = job.read_images(set_name), [], defaultdict[str, list[LoadTestRun]](list)
        start_time = time.perf_counter()
        model.predict_batch(images)
        round_images = images * max(round(_ROUND_SECONDS / (time.perf_counter() - start_time)), 4)
        for round_index in range(round_count + 1):  # round 0 is a warm-up, and is discarded
            for label in [_STREAM_LABEL, *endpoints][:: -1 if round_index % 2 else 1]:
                if label == _STREAM_LABEL:
                    start_time = time.perf_counter()
                    stream_rates.append(sum(1 for _ in model.stream(round_images)) / (time.perf_counter() - start_time))
                else:
                    server, encode = endpoints[label]
                    runs[label].append(
                        server.send_requests(list(map(encode, images)), _CLIENT_COUNT, len(round_images))
                    )
        stream_rate = statistics.harmonic_mean(stream_rates[1:])
        print(f"\n| {set_name} | Images/s | Adjusted images/s | Relative to `stream` | p99 ms | One client, p50 ms |")
        print(f"|---|{'---:|' * 5}\n| {_STREAM_LABEL} | {stream_rate:.0f} | {stream_rate:.0f} | 100% | | |")
        for label, (server, encode) in endpoints.items():
            timed_runs = runs[label][1:]
            serial_run = server.send_requests(list(map(encode, images)), 1, 2 * len(images))
            measured_rate = round_count * len(round_images) / sum(run.wall_seconds for run in timed_runs)
            adjusted_rate = compute_adjusted_throughput(timed_runs)
            latencies = [response.latency_seconds for run in timed_runs for response in run.responses]
            p99_ms = 1000 * np.percentile(latencies, 99)
            p50_ms = 1000 * np.median([response.latency_seconds for response in serial_run.responses])
            rate_cells = f"{measured_rate:.0f} | {adjusted_rate:.0f} | {adjusted_rate / stream_rate:.0%}"
            print(f"| {label} | {rate_cells} | {p99_ms:.0f} | {p50_ms:.1f} |", flush=True)
        throughputs[set_name] = compute_adjusted_throughput(runs[_SERVE_LABEL][1:])
    return throughputs


def measure_overload(
    model: trtship.Model, server: BenchmarkedServer, job: PeerJob, throughputs: dict[str, float]
) -> None:
    """Send each image set at three times its rate in `throughputs`, and print the responses and the peak memory."""
    print("\n| At three times capacity | Sent | Correct | 503 | Other | Correct/s | 503, p50 and p99 ms | MiB |")
    print(f"|---|{'---:|' * 7}")
    for set_name, throughput in throughputs.items():
        images, memory_mib = job.read_images(set_name), [server.read_memory_mib("VmRSS")]
        expected = [f"{format_json_line('-', result)}\n".encode() for result in model.stream(images)]
        generator, runs = LoadGenerator(server.port, list(map(encode_raw_request, images))), []
        for _ in range(2):
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets VmHWM, the peak RSS
            runs.append(uvloop.run(generator.run_open_loop(3 * throughput, _OVERLOAD_SECONDS / 2)))
            memory_mib.append(server.read_memory_mib("VmHWM"))
        responses = [response for run in runs for response in run.responses]
        rejected = [response for response in responses if response.status == 503 and b"retry-after" in response.headers]
        correct_count = sum(response.body == expected[response.request_index] for response in responses)
        counts = (len(responses), correct_count, len(rejected), len(responses) - correct_count - len(rejected))
        p50_ms, p99_ms = 1000 * np.percentile([response.latency_seconds for response in rejected], [50, 99])
        cells = [
            set_name,
            *(f"{count:,}" for count in counts),
            f"{correct_count / sum(run.wall_seconds for run in runs):.0f}",
            f"{p50_ms:.1f}, {p99_ms:.1f}",
            f"{memory_mib[0]}, then peaks of {memory_mib[1]} and {memory_mib[2]}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the peers' virtualenv")
    parser.add_argument("bundle", help="a bundle with INT8, whose source model is still at its recorded path")
    parser.add_argument("images", type=Path, help="a directory of images")
    parser.add_argument("--rounds", type=int, default=4, help="the number of timed rounds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as job_directory, ExitStack() as exit_stack:
        job, _ = prepare_job(arguments.bundle, arguments.images, job_directory)
        serve_command = [sys.executable, "-m", "trtship", "serve", job.bundle, "--name", "m", "--port", "{port}"]
        trtship_server = BenchmarkedServer(serve_command, job, exit_stack)
        model = exit_stack.enter_context(trtship.load(job.bundle))
        model.warm_up()
        peer_command = [arguments.python, "-m", "benchmarks.peers.serving.peer_servers"]
        job_path = str(job.get_path("job.json"))
        peer_servers = {
            name: BenchmarkedServer([*peer_command, name.lower(), "{port}", job_path], job, exit_stack)
            for name in ("LitServe", "FastAPI")
        }
        throughputs = compare_servers(model, trtship_server, peer_servers, job, arguments.rounds)
        measure_overload(model, trtship_server, job, throughputs)


if __name__ == "__main__":
    main()

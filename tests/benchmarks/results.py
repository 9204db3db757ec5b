"""Synthetic benchmark results."""

from trtship.benchmarks.memory import MemoryUsage
from trtship.benchmarks.report import BenchmarkResult
from trtship.bundle import Precision
from trtship.timing import Timing


def create_result(name, latency_ms, accuracy=None, host_mib=100, gpu_mib=None, device="cuda:0"):
    """`name` is a backend and a precision, such as "tensorrt int8". The network takes all of `latency_ms`."""
    backend, precision = name.split()
    timings = {1: Timing.from_samples([latency_ms / 1000], 1)}
    return BenchmarkResult(
        backend,
        Precision(precision),
        device,
        end_to_end=timings,
        network=timings,
        memory=MemoryUsage(host_mib, gpu_mib),
        accuracy=accuracy,
    )

"""Measuring a runner's memory usage in a dedicated subprocess, which executes this module."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path

from trtship.benchmarks.runners import BenchmarkConfig, open_runner
from trtship.bundle import Bundle, Precision
from trtship.errors import BackendError
from trtship.runtime.cuda.driver import get_primary_context

_BYTES_PER_MIB = 2**20
_OUTPUT_PREFIX = "peak KiB "


@dataclass(frozen=True)
class MemoryUsage:
    """The memory usage of a new process that loads a model and serves one image.

    Attributes:
        host_mib: The peak resident set size, including Python and the libraries.
        gpu_mib: The GPU memory in use, including the CUDA context. None on a CPU.
    """

    host_mib: float
    gpu_mib: float | None


def measure_memory(
    config: BenchmarkConfig, bundle: Bundle, model: str | None, weights: str | None, image: bytes
) -> MemoryUsage:
    """Run `config` on the encoded `image` in a subprocess. Raises BackendError if the subprocess fails.

    `model` and `weights` locate the source model, and are read only if `config.uses_pytorch`.
    """
    request = json.dumps([astuple(config), str(bundle.path), model, weights, image.hex()])
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    with (
        _track_gpu_memory(config.gpu) as get_gpu_mib,
        tempfile.TemporaryFile("w+") as stderr,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=stderr, text=True) as process,
    ):
        assert process.stdin and process.stdout
        print(request, file=process.stdin, flush=True)
        for line in process.stdout:
            if line.startswith(_OUTPUT_PREFIX):
                return MemoryUsage(int(line.removeprefix(_OUTPUT_PREFIX)) / 1024, get_gpu_mib())
        stderr.seek(0)
        last_error_line = stderr.read().strip().rpartition("\n")[2]
    raise BackendError(
        f"The subprocess that measures the memory of {config} failed: {last_error_line}.", remedy="Run: trtship doctor"
    )


@contextmanager
def _track_gpu_memory(gpu: int | None) -> Iterator[Callable[[], float | None]]:
    """Yield a function that returns the MiB allocated on `gpu` since entry, by any process."""
    if gpu is None:
        yield lambda: None
        return
    context = get_primary_context(gpu)
    with context:
        initial_free_bytes = context.get_free_memory()
        yield lambda: (initial_free_bytes - context.get_free_memory()) / _BYTES_PER_MIB


def _run_worker() -> None:
    (backend, precision, gpu), bundle_path, model, weights, image_hex = json.loads(sys.stdin.readline())
    config, bundle, module = BenchmarkConfig(backend, Precision(precision), gpu), Bundle.open(bundle_path), None
    if config.uses_pytorch:
        from trtship.export.sources.registry import load_model

        module = load_model(model, weights, bundle.manifest.description.preprocessing.size).module
    with closing(open_runner(config, bundle, module)) as runner:
        for _ in range(2):
            runner.predict_batch([bytes.fromhex(image_hex)])
        # getrusage would include the parent's peak, which survives exec.
        peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        print(f"\n{_OUTPUT_PREFIX}{peak_kib}", flush=True)
        sys.stdin.read()  # keep the runner open until the parent has read the free GPU memory


if __name__ == "__main__":
    _run_worker()

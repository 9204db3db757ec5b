"""Compare trtship with PyTorch in one process, in interleaved rounds. It does not need the peers' environment.

    python -m benchmarks.versus_pytorch BUNDLE IMAGES [--model MODEL] [--device cpu]

It measures the latency from one decoded array to its result, and then the throughput on a list of encoded images.
"""

import copy
import itertools
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch

import trtship
from benchmarks.peers.speed.pytorch_runners import (
    COMPILED_RUNNER_NAME,
    DATA_LOADER_RUNNER_NAME,
    EAGER_RUNNER_NAME,
    compile_module,
    create_data_loader_runner,
)
from benchmarks.stages import parse_arguments
from trtship.benchmarks.eager import EagerRunner
from trtship.bundle import Bundle, Precision
from trtship.runtime.cpu import describe_cpu
from trtship.runtime.cuda.driver import describe_gpu
from trtship.runtime.imaging.images import decode_image
from trtship.timing import time_interleaved

_ARRAY_COUNT = 16
_GPU_IMAGE_COUNT = 4096  # makes the time to fill the queues a small fraction of a pass


def compare_with_pytorch(bundle: Bundle, module: torch.nn.Module, images: Sequence[bytes], device: str) -> None:
    spec, on_gpu = bundle.manifest.description, device == "cuda"
    precision = Precision.FP16 if on_gpu else Precision.FP32
    print(describe_cpu(), *([describe_gpu(0).name] if on_gpu else []), sep="; ")
    images = list(itertools.islice(itertools.cycle(images), _GPU_IMAGE_COUNT if on_gpu else len(images)))
    # The loader forks its workers, which must happen before trtship starts threads.
    run_loader = create_data_loader_runner(EagerRunner(copy.deepcopy(module), spec, precision, device), on_gpu)
    deque(run_loader(images[:64]), maxlen=0)
    with trtship.load(bundle.path, device=device) as model:
        model.warm_up()
        eager, compiled = (
            EagerRunner(module, spec, Precision.FP32, device),
            EagerRunner(copy.deepcopy(module), spec, precision, device),
        )
        compile_module(compiled, on_gpu)
        arrays = [decode_image(image) for image in images[:_ARRAY_COUNT]]

        def bind_array_cycle(predict_batch: Callable[[list[object]], object]) -> Callable[[], object]:
            cycle = itertools.cycle(arrays)
            return lambda: predict_batch([next(cycle)])

        runners = {EAGER_RUNNER_NAME: eager, COMPILED_RUNNER_NAME: compiled, f"trtship, {model.choice}": model}
        calls = {name: bind_array_cycle(runner.predict_batch) for name, runner in runners.items()}  # type: ignore[attr-defined]
        _print_medians("Array to result", time_interleaved(calls, seconds=2), image_count=1)

        def consume_results(predict_images: Callable[[Sequence[bytes]], Iterable[object]]) -> None:
            deque(predict_images(images), maxlen=0)

        passes = {
            DATA_LOADER_RUNNER_NAME: partial(consume_results, run_loader),
            "trtship stream": partial(consume_results, model.stream),
        }
        _print_medians("Encoded bytes to results", time_interleaved(passes, seconds=0, rounds=3), len(images))


def _print_medians(title: str, samples: dict[str, list[float]], image_count: int) -> None:
    """The last entry of `samples` is trtship's."""
    median_ms = {name: 1000 * statistics.median(seconds) / image_count for name, seconds in samples.items()}
    *_, trtship_ms = median_ms.values()
    print(f"\n| {title} | ms per image | Ratio to trtship |\n|---|---:|---:|")
    for name, ms in median_ms.items():
        print(f"| {name} | {ms:.3f} | {ms / trtship_ms:.1f} |", flush=True)


if __name__ == "__main__":
    compare_with_pytorch(*parse_arguments(__doc__))

"""Time two stages in isolation: the runtime's overhead over the network alone, and NMS against torchvision's.

python -m benchmarks.stages BUNDLE IMAGES [--model MODEL] [--device cpu]
"""

import argparse
import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trtship import load
from trtship.batch.directories import list_images
from trtship.benchmarks.eager import EagerRunner
from trtship.benchmarks.tasks.detection import DetectionBenchmarkTask
from trtship.bundle import Bundle, EngineBindings, ModelSpec, Task
from trtship.export.source_model import load_source_model
from trtship.runtime.cuda.driver import CudaStream
from trtship.runtime.cuda.memory import ParameterTable
from trtship.runtime.cuda.nms import CudaNms
from trtship.runtime.imaging.images import decode_image
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.network_access import bind_network
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import Detections, Outcome, PredictOptions
from trtship.timing import time_interleaved

_SECONDS = 1
_BATCH_SIZE = 32


def print_stage_times(bundle: Bundle, module: torch.nn.Module, images: Sequence[bytes], device: str) -> None:
    spec = bundle.manifest.description
    if spec.task == Task.DETECT:
        _print_nms_times(module, spec, images, device)
    array = decode_image(images[0])
    with load(bundle.path, device=device) as model:
        total_ms, network_ms = _measure_median_ms(lambda: model.predict(array), bind_network(model, [array]))
        print(
            f"\nOn {model.choice}, predict(array) takes {total_ms:.3f} ms; the network alone takes {network_ms:.3f} ms."
        )


def _print_nms_times(module: torch.nn.Module, spec: ModelSpec, images: Sequence[bytes], device: str) -> None:
    """Both implementations start from the same float32 raw outputs on the device, and end with boxes on the host."""
    eager, outputs = EagerRunner(module, spec, device=device), list[Tensor]()
    with eager.module.register_forward_hook(
        lambda _, __, raw: outputs.extend([raw] if isinstance(raw, Tensor) else raw)
    ):
        eager.predict_batch(itertools.islice(itertools.cycle(images), _BATCH_SIZE))
    print("\n| Batch | Confidence | torchvision, ms | trtship, ms | Speedup | Matching images |\n|" + "---:|" * 6)
    for batch_size, confidence in itertools.product((1, _BATCH_SIZE), (0.25, 0.001)):
        _print_nms_row([output[:batch_size].contiguous() for output in outputs], spec, PredictOptions(confidence))


def _print_nms_row(outputs: list[Tensor], spec: ModelSpec, options: PredictOptions) -> None:
    task, batch_size = DetectionBenchmarkTask(), len(outputs[0])
    transforms = [create_identity_transform(spec.preprocessing)] * batch_size

    @torch.inference_mode()
    def run_torchvision() -> list[Detections]:
        return task.postprocess_outputs(outputs, spec, transforms, options)

    with ExitStack() as owner:
        run_trtship = _bind_nms(outputs, spec, options, owner)
        match_count = sum(map(_has_same_boxes, run_torchvision(), run_trtship()))
        torchvision_ms, trtship_ms = _measure_median_ms(run_torchvision, run_trtship)
    times = f"{torchvision_ms:.2f} | {trtship_ms:.3f} | {torchvision_ms / trtship_ms:.1f}x"
    print(f"| {batch_size} | {options.confidence} | {times} | {match_count} of {batch_size} |")


def _bind_nms(
    outputs: list[Tensor], spec: ModelSpec, options: PredictOptions, owner: ExitStack
) -> Callable[[], list[Outcome]]:
    batch_size = len(outputs[0])
    transforms = [create_identity_transform(spec.preprocessing)] * batch_size
    if not outputs[0].is_cuda:
        arrays, postprocessor = [output.numpy() for output in outputs], Postprocessor(spec)
        return lambda: postprocessor.process_batch(arrays, transforms, options)
    torch.cuda.synchronize()
    stream = owner.enter_context(closing(CudaStream(0)))
    owner.enter_context(stream.context)
    addresses = {name: output.data_ptr() for name, output in zip(spec.outputs, outputs, strict=True)}
    table = ParameterTable(stream, batch_size, owner)
    nms = CudaNms(stream, table, spec, EngineBindings.from_model_spec(spec), addresses, batch_size, owner)

    def enqueue_nms() -> None:
        table.upload_parameters()
        nms.enqueue_kernels(batch_size)

    def run_nms(launch: Callable[[], object]) -> list[Outcome]:
        nms.configure_batch(transforms, options)
        launch()
        stream.synchronize()
        return nms.collect_results(batch_size) or []

    run_nms(enqueue_nms)
    launch_graph = stream.capture_graph(enqueue_nms, owner)
    return lambda: run_nms(launch_graph)


def _has_same_boxes(expected: Detections, actual: Outcome) -> bool:
    """Compare in any order: the two sigmoid implementations differ in the last bit, which can reorder the boxes."""
    assert isinstance(actual, Detections)
    is_close = (np.abs(expected.xyxy[:, None] - actual.xyxy) < 0.01).all(axis=2)
    return len(expected) == len(actual) and bool(
        (is_close & (expected.class_id[:, None] == actual.class_id)).any(axis=1).all()
    )


def _measure_median_ms(*calls: Callable[[], object]) -> list[float]:
    return [1000 * float(np.median(samples)) for samples in time_interleaved(dict(enumerate(calls)), _SECONDS).values()]


def parse_arguments(description: str | None) -> tuple[Bundle, torch.nn.Module, list[bytes], str]:
    """Returns the bundle, its source model, the encoded images and the device."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Bundle.open)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments = parser.parse_args()
    images = [path.read_bytes() for path in list_images(arguments.images)[:256]]
    return arguments.bundle, load_source_model(arguments.bundle, arguments.model, None).module, images, arguments.device


if __name__ == "__main__":
    print_stage_times(*parse_arguments(__doc__))

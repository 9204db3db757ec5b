"""PyTorch's runners: eager, compiled, and batched through a DataLoader."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.peers.speed.trtship_runners import get_top_class_id
from benchmarks.peers.speed.worker import PeerJob, PeerRunner, create_serial_runner
from trtship.benchmarks.eager import EagerRunner
from trtship.bundle import Bundle, Precision
from trtship.engines.targets import DEFAULT_MAX_BATCH
from trtship.export.source_model import load_source_model
from trtship.runtime.cpu import describe_cpu, get_usable_core_count
from trtship.runtime.results import PredictOptions

EAGER_RUNNER_NAME = "Eager PyTorch FP32"
COMPILED_RUNNER_NAME = "Compiled PyTorch"
DATA_LOADER_RUNNER_NAME = "PyTorch DataLoader"

_CPU_BATCH_SIZE = 8


class _ChannelsLastModule(nn.Module):
    def __init__(self, module: nn.Module, use_bfloat16: bool) -> None:
        super().__init__()
        self.module = module.to(memory_format=torch.channels_last)
        self.use_bfloat16 = use_bfloat16

    def forward(self, batch: Tensor) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.use_bfloat16):
            return self.module(batch.contiguous(memory_format=torch.channels_last))


class _IdentityDataset:
    """Its keys are the encoded images themselves, so that the same persistent workers can serve every image set."""

    def __getitem__(self, image: bytes) -> bytes:
        return image


def compile_module(eager: EagerRunner, on_gpu: bool) -> EagerRunner:
    """Compile `eager.module` in place: channels-last, with CUDA graphs on a GPU or bfloat16 on a CPU that has it."""
    module = _ChannelsLastModule(eager.module, use_bfloat16=not on_gpu and "bf16" in describe_cpu())
    options: dict[str, Any] = {"freezing": True, "triton.cudagraphs": on_gpu}
    eager.module = torch.compile(module.eval(), options=options)  # type: ignore[assignment]
    return eager


def create_data_loader_runner(eager: EagerRunner, on_gpu: bool) -> PeerRunner:
    """Decode and resize in persistent DataLoader workers, and run `eager.module` on channels-last batches."""
    batches, batch_size = list[Sequence[bytes]](), DEFAULT_MAX_BATCH if on_gpu else _CPU_BATCH_SIZE
    eager.module = _ChannelsLastModule(eager.module, use_bfloat16=False)
    data_loader: Any = DataLoader(
        _IdentityDataset(),  # type: ignore[arg-type]
        batch_sampler=batches,  # type: ignore[arg-type]
        collate_fn=eager.resize_images,
        num_workers=get_usable_core_count(),
        multiprocessing_context="fork",  # the other start methods would pickle the network for each worker
        persistent_workers=True,
        pin_memory=on_gpu,
    )

    def predict_classes(images: Sequence[bytes]) -> Iterator[int]:
        batches[:] = [images[start : start + batch_size] for start in range(0, len(images), batch_size)]
        for pixels, transforms in data_loader:
            yield from map(get_top_class_id, eager.predict_resized(pixels, transforms, PredictOptions()))

    return predict_classes


def _load_eager_runner(job: PeerJob, *, fp16: bool) -> EagerRunner:
    bundle = Bundle.open(job.bundle)
    module = load_source_model(bundle, None, None, verify_parity=False).module
    precision = Precision.FP16 if fp16 else Precision.FP32
    return EagerRunner(module, bundle.manifest.description, precision, "cuda" if job.gpu else "cpu")


def _to_serial_runner(eager: EagerRunner) -> PeerRunner:
    return create_serial_runner(lambda image: get_top_class_id(eager.predict_batch([image])[0]))


PEER_RUNNERS = {
    EAGER_RUNNER_NAME: lambda job: _to_serial_runner(_load_eager_runner(job, fp16=False)),
    COMPILED_RUNNER_NAME: lambda job: _to_serial_runner(compile_module(_load_eager_runner(job, fp16=job.gpu), job.gpu)),
    DATA_LOADER_RUNNER_NAME: lambda job: create_data_loader_runner(_load_eager_runner(job, fp16=job.gpu), job.gpu),
}

"""A PyTorch module as the network of trtship's CUDA pipeline.

It isolates the speedup of the CUDA kernels and the CUDA graph from TensorRT's, and runs on GPUs that TensorRT does
not support.
"""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from trtship.benchmarks.eager import TORCH_DTYPES
from trtship.bundle import EngineBindings, ModelSpec, Precision
from trtship.engines.targets import DEFAULT_MAX_BATCH
from trtship.export.tracing import flatten_nested
from trtship.runtime.cuda.driver import CudaStream, Launcher
from trtship.runtime.cuda.pipeline import CudaPipeline


def create_torch_pipeline(module: nn.Module, spec: ModelSpec, precision: Precision, gpu: int) -> CudaPipeline:
    """Create a CUDA pipeline with float32 bindings, in which each execution slot runs a copy of `module`."""
    create_network = partial(TorchNetwork, module, spec, TORCH_DTYPES[precision], DEFAULT_MAX_BATCH)
    return CudaPipeline(gpu, spec, EngineBindings.from_model_spec(spec), DEFAULT_MAX_BATCH, create_network)


class TorchNetwork:
    """Runs `module` on `stream`. `addresses` holds the device pointers of the input and then of each output."""

    def __init__(
        self,
        module: nn.Module,
        spec: ModelSpec,
        dtype: torch.dtype,
        max_batch: int,
        stream: CudaStream,
        addresses: Mapping[str, int],
        owner: ExitStack,
    ) -> None:
        device = torch.device("cuda", stream.context.index)
        self._module, self._dtype = copy.deepcopy(module).to(device, dtype), dtype
        self._stream = torch.cuda.ExternalStream(stream.handle, device)  # type: ignore[no-untyped-call]
        shapes = (spec.input_shape, *spec.outputs.values())
        self._input, *self._outputs = (
            _wrap_device_pointer(pointer, (max_batch, *shape), device)
            for pointer, shape in zip(addresses.values(), shapes, strict=True)
        )
        torch.cuda.synchronize(device)  # the weights were copied on PyTorch's default stream

    def enqueue(self, batch_size: int) -> None:
        with torch.cuda.stream(self._stream), torch.no_grad():
            outputs = flatten_nested(self._module(self._input[:batch_size].to(self._dtype)))
            for buffer, output in zip(self._outputs, outputs, strict=True):
                buffer[:batch_size].copy_(output.reshape_as(buffer[:batch_size]))  # unit axes may differ

    def capture_graph(self, batch_size: int, enqueue: Launcher, owner: ExitStack) -> Launcher:
        # PyTorch must perform the capture, or its caching allocator would reuse the graph's memory.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
            enqueue()
        owner.callback(graph.reset)

        def launch_graph() -> None:
            with torch.cuda.stream(self._stream):
                graph.replay()

        return launch_graph


def _wrap_device_pointer(pointer: int, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return a contiguous float32 tensor over the memory at `pointer`, without copying or owning it."""
    interface = {"data": (pointer, False), "shape": shape, "typestr": "<f4", "strides": None, "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)

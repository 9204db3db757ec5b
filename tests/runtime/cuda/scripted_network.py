"""A CUDA pipeline whose network returns the outputs that a test sets, and exposes the input that it received."""

from contextlib import closing, contextmanager

import numpy as np

import trtship
from trtship.bundle import AnchorHead, Binding, DflHead, EngineBindings, Precision, TensorFormat
from trtship.runtime.backends.execution_config import Backend, ExecutionConfig
from trtship.runtime.cuda.pipeline import CudaPipeline
from trtship.runtime.imaging.decoding import DecodedImage
from trtship.runtime.imaging.images import get_image_size
from trtship.runtime.results import PredictOptions

MAX_BATCH = 4


class ScriptedNetwork:
    def __init__(self, spec, bindings, max_batch, stream, addresses, owner):
        self.spec, self.bindings, self.stream, self.addresses = spec, bindings, stream, addresses
        allocate = stream.context.allocate_pinned_array
        self.tensors = {
            binding.name: allocate((max_batch, *binding.memory_shape), binding.dtype, owner)
            for binding in bindings.tensors
        }
        self.input = self.tensors.pop(bindings.input.name)
        self.captured_sizes = []

    def set_outputs(self, outputs):
        """Set the documented `outputs`, with NaN in padding channels. Returns them rounded to the engine's type."""
        rounded = []
        for output, parts in zip(outputs, self.bindings.outputs.values(), strict=True):
            rounded.append(output := np.asarray(output).astype(parts[0].dtype).astype(np.float32))
            if parts[0].format == TensorFormat.LINEAR:
                self.tensors[parts[0].name][: len(output)] = output
                continue
            remaining = output.transpose(0, 2, 3, 1) if isinstance(self.spec.head, DflHead) else output
            for part in parts:
                values, remaining = np.split(remaining, [part.shape[0] - part.padding_channels], axis=3)
                self.tensors[part.name][...] = np.nan
                self.tensors[part.name][: len(output), ..., : values.shape[3]] = values
        return rounded

    def enqueue(self, batch_size):
        self.stream.copy_to_host(self.input[:batch_size], self.addresses[self.bindings.input.name])
        for name, tensor in self.tensors.items():
            self.stream.copy_to_device(self.addresses[name], tensor.ctypes.data, tensor[:batch_size].nbytes)

    def capture_graph(self, batch_size, enqueue, owner):
        self.captured_sizes.append(batch_size)
        return self.stream.capture_graph(enqueue, owner)


def create_hwc8_binding(name, channels, *grid):
    return Binding(name, "float16", (channels + -channels % 8, *grid), TensorFormat.HWC8, -channels % 8)


def create_bindings(spec, layout):
    """`layout` is "documented", "half", "hwc8", "hwc8-joined" (a DFL level in one tensor) or a space-to-depth block."""
    documented, (channels, height, width) = EngineBindings.from_model_spec(spec), spec.input_shape
    if layout == "documented":
        return documented
    if layout == "half":
        return EngineBindings(Binding("images", "float16", spec.input_shape), documented.outputs)
    block, outputs = layout if isinstance(layout, int) else 1, dict(documented.outputs)
    for name, shape in spec.outputs.items():
        if isinstance(spec.head, AnchorHead):
            outputs[name] = (create_hwc8_binding(name, shape[2], *shape[:2]),)
        elif isinstance(spec.head, DflHead):
            counts = [shape[0]] if layout == "hwc8-joined" else [4 * spec.head.reg_max, len(spec.labels)]
            outputs[name] = tuple(
                create_hwc8_binding(f"{name}.{index}", count, *shape[1:]) for index, count in enumerate(counts)
            )
    return EngineBindings(
        create_hwc8_binding("images", channels * block**2, height // block, width // block), outputs, block
    )


def create_pipeline(spec, layout="documented", slot_count=1, max_batch=MAX_BATCH):
    """Returns the pipeline, and each slot's network."""
    bindings, networks = create_bindings(spec, layout), []

    def create_network(*arguments):
        networks.append(ScriptedNetwork(spec, bindings, max_batch, *arguments))
        return networks[-1]

    return CudaPipeline(0, spec, bindings, max_batch, create_network, slot_count), networks


@contextmanager
def open_pipeline(spec, layout="documented", **options):
    pipeline, (network,) = create_pipeline(spec, layout, **options)
    with closing(pipeline):
        yield pipeline, network


def create_model(spec, **options):
    pipeline, networks = create_pipeline(spec, **options)
    return trtship.Model(pipeline, spec, ExecutionConfig(Backend.AUTO, Precision.FP32, 0), PredictOptions()), networks


def preprocess_pixels(pipeline, pixels):
    return pipeline.prepare_image(DecodedImage(pixels, get_image_size(pixels)))

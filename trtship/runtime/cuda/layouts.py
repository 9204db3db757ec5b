"""Conversions, in NumPy, between a bundle's documented tensors and those of an engine's bindings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtship.bundle import EngineBindings, ModelSpec, TensorFormat
from trtship.runtime.postprocess import get_postprocessor_type
from trtship.types import Float32Array


def arrange_input(batch: Float32Array, bindings: EngineBindings) -> NDArray[Any]:
    """Convert the documented NCHW input to the engine's type and memory order, as preprocess.cu writes it."""
    binding, block = bindings.input, bindings.space_to_depth
    if binding.format == TensorFormat.LINEAR:
        return batch.astype(binding.dtype)
    height, width, _ = binding.memory_shape
    cells = batch.reshape(*batch.shape[:2], height, block, width, block).transpose(0, 2, 4, 3, 5, 1)
    padding = [(0, 0)] * 3 + [(0, binding.padding_channels)]
    return np.pad(cells.reshape(len(batch), height, width, -1), padding).astype(binding.dtype)


def restore_outputs(
    tensors: Mapping[str, NDArray[Any]], image_count: int, bindings: EngineBindings, spec: ModelSpec
) -> list[Float32Array]:
    """Convert the first `image_count` images of the engine's output `tensors`, by name, to the documented outputs."""
    outputs = []
    for parts in bindings.outputs.values():
        if parts[0].format == TensorFormat.LINEAR:
            output = tensors[parts[0].name][:image_count]
        else:
            unpadded = [
                tensors[part.name][:image_count, ..., : part.shape[0] - part.padding_channels] for part in parts
            ]
            output = np.concatenate(unpadded, axis=3)
            head = get_postprocessor_type(spec).get_grid_head(spec)
            output = output if head and head.channels_last else output.transpose(0, 3, 1, 2)
        outputs.append(np.asarray(output, np.float32, order="C"))
    return outputs

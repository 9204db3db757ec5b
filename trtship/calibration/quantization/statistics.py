"""Collecting activation histograms and layer Hessians in one pass over the inputs, in constant memory."""

from collections.abc import Collection
from typing import Protocol

import onnx_ir as ir

from trtship.calibration.quantization.hessians import HessianAccumulator
from trtship.calibration.quantization.ranges import HistogramSample, TensorHistogram
from trtship.graphs.editing import get_name
from trtship.graphs.runner import GraphRunner
from trtship.progress import track_iteration
from trtship.runtime.cpu import get_worker_count, parallel_map
from trtship.types import Float32Array


class CalibrationInputs(Protocol):
    """A sequence of preprocessed network inputs, each with batch size 1."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Float32Array: ...


def collect_statistics(
    model: ir.Model, tensors: Collection[str], layers: Collection[str], inputs: CalibrationInputs
) -> tuple[dict[str, TensorHistogram], dict[str, HessianAccumulator]]:
    """Return the histogram of each of `tensors` and the Hessian of each of `layers`, by name.

    `tensors` must include the input of every layer.
    """
    tensor_names = sorted(tensors)
    runner = GraphRunner.with_named_outputs(model, tensor_names, concurrent_calls=get_worker_count())
    nodes = [node for node in model.graph if node.name in layers]
    histograms = {name: TensorHistogram() for name in tensor_names}
    hessians = {get_name(node): HessianAccumulator(node, len(inputs)) for node in nodes}

    def sample_activations(input_index: int) -> tuple[list[HistogramSample], list[Float32Array]]:
        activations = dict(zip(tensor_names, runner(inputs[input_index]), strict=True))
        patches_by_layer = [
            hessians[get_name(node)].sample_patches(activations[get_name(node.inputs[0])], seed=input_index)
            for node in nodes
        ]
        return list(map(HistogramSample.from_tensor, activations.values())), patches_by_layer

    results = parallel_map(sample_activations, range(len(inputs)))
    for samples, patches_by_layer in track_iteration(results, "Collecting ranges", len(inputs)):
        for histogram, sample in zip(histograms.values(), samples, strict=True):
            histogram.add_sample(sample)
        for accumulator, patches in zip(hessians.values(), patches_by_layer, strict=True):
            accumulator.add_patches(patches)
    return histograms, hessians

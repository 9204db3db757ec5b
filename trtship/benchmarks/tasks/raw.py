"""Benchmarking a network whose outputs are returned without post-processing."""

from collections.abc import Sequence

from torch import Tensor

from trtship.benchmarks.tasks.base import BenchmarkTask
from trtship.bundle import ModelSpec
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.results import PredictOptions, Tensors


class RawBenchmarkTask(BenchmarkTask[Tensors]):
    def postprocess_outputs(
        self, outputs: Sequence[Tensor], spec: ModelSpec, transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Tensors]:
        return list(map(Tensors, zip(*(output.cpu().numpy() for output in outputs), strict=True)))

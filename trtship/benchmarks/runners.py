"""The configurations that a benchmark compares, and the runner interface that executes them.

PyTorch is imported only when a PyTorch runner is opened, so that it does not count towards another runner's memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, Unpack

from trtship.bundle import Bundle, Precision
from trtship.errors import UnavailableError
from trtship.evaluation.inference import StreamingModel
from trtship.runtime import network_access
from trtship.runtime.backends.execution_config import Backend, ExecutionConfig
from trtship.runtime.backends.registry import BACKENDS
from trtship.runtime.imaging.decoding import DecodedImage, decode_for_network
from trtship.runtime.imaging.images import ImageInput
from trtship.runtime.loading import open_model
from trtship.runtime.model import Model, OptionOverrides
from trtship.runtime.results import Failure, PredictOptions, Result

if TYPE_CHECKING:
    from torch import nn

# These values are stored in the `backend` key of the JSON report.
EAGER_PYTORCH = "pytorch"
PYTORCH_IN_CUDA_PIPELINE = "pytorch in our pipeline"
PYTORCH_BACKENDS = (EAGER_PYTORCH, PYTORCH_IN_CUDA_PIPELINE)

TimedCall = Callable[[], object]


@dataclass(frozen=True)
class BenchmarkConfig:
    backend: str  # a `Backend`, or one of `PYTORCH_BACKENDS`
    precision: Precision
    gpu: int | None  # None for the CPU

    @property
    def uses_pytorch(self) -> bool:
        return self.backend in PYTORCH_BACKENDS

    @property
    def execution(self) -> ExecutionConfig:
        """The runtime's equivalent. PyTorch is not a runtime backend, so it maps to `Backend.AUTO`."""
        return ExecutionConfig(Backend.AUTO if self.uses_pytorch else Backend(self.backend), self.precision, self.gpu)

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}"


class StageCalls(NamedTuple):
    """One call for each stage of one image's prediction, with its input already computed."""

    decode: TimedCall
    resize: TimedCall
    network: TimedCall
    inference: TimedCall  # everything after `resize`, including `network`


class BenchmarkRunner(StreamingModel, Protocol):
    def predict_batch(self, images: Iterable[ImageInput], **options: Unpack[OptionOverrides]) -> list[Result]: ...

    def warm_up(self) -> None:
        """Compile everything that a timed call would otherwise have to."""

    def bind_network(self, images: Sequence[ImageInput]) -> TimedCall:
        """Preprocess `images` now, and return a function that runs only the network on them and waits for it."""

    def bind_stages(self, image: bytes) -> StageCalls:
        """Preprocess the encoded `image` now, and return a function for each stage of its prediction."""

    def close(self) -> None: ...


class ModelRunner:
    """The `BenchmarkRunner` of a trtship `Model`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def predict_batch(self, images: Iterable[ImageInput], **options: Unpack[OptionOverrides]) -> list[Result]:
        return self._model.predict_batch(images, **options)

    def stream(self, images: Iterable[ImageInput], **options: Unpack[OptionOverrides]) -> Iterator[Result | Failure]:
        return self._model.stream(images, **options)

    def warm_up(self) -> None:
        self._model.warm_up()

    def bind_network(self, images: Sequence[ImageInput]) -> TimedCall:
        return network_access.bind_network(self._model, images)

    def bind_stages(self, image: bytes) -> StageCalls:
        pipeline, run_network = self._model.pipeline, self.bind_network([image])
        decode = partial(decode_for_network, image, self._model.description.preprocessing)
        resize = partial(pipeline.prepare_image, DecodedImage(*decode()))
        return StageCalls(decode, resize, run_network, partial(pipeline.run_batch, [resize()], PredictOptions()))

    def close(self) -> None:
        self._model.close()


def list_configs(bundle: Bundle, gpu: int | None) -> Iterator[BenchmarkConfig]:
    """Yield the PyTorch configurations, eager FP32 first, then each registered backend at each bundled precision."""
    yield from (BenchmarkConfig(EAGER_PYTORCH, precision, gpu) for precision in (Precision.FP32, Precision.FP16))
    if gpu is not None:
        yield BenchmarkConfig(PYTORCH_IN_CUDA_PIPELINE, Precision.FP16, gpu)
    for backend, on_gpu in BACKENDS:
        if on_gpu == (gpu is not None):
            yield from (BenchmarkConfig(backend, precision, gpu) for precision in bundle.manifest.precisions)


def open_runner(config: BenchmarkConfig, bundle: Bundle, module: "nn.Module | None") -> BenchmarkRunner:
    """Open one runner. `module` is required if `config.uses_pytorch`. Raises UnavailableError if it cannot run."""
    execution = config.execution
    if not config.uses_pytorch:
        return ModelRunner(open_model(bundle, execution.precision, execution.backend, execution.device))
    import torch

    from trtship.benchmarks.eager import EagerRunner
    from trtship.benchmarks.torch_network import create_torch_pipeline

    assert module is not None
    spec = bundle.manifest.description
    if config.gpu is not None and not torch.cuda.is_available():
        raise UnavailableError(
            f"PyTorch {torch.__version__} cannot use {execution.device}: torch.cuda.is_available() is False.",
            remedy="Install a CUDA build of PyTorch.",
        )
    if config.backend == EAGER_PYTORCH:
        return EagerRunner(module, spec, config.precision, execution.device)
    assert config.gpu is not None
    pipeline = create_torch_pipeline(module, spec, config.precision, config.gpu)
    return ModelRunner(Model(pipeline, spec, execution, PredictOptions()))


def open_available_runners(
    bundle: Bundle, gpu: int | None, module: "nn.Module | None", stack: ExitStack, notes: list[str]
) -> dict[BenchmarkConfig, BenchmarkRunner]:
    """Open every runner that this machine supports, and append the reason for each skipped one to `notes`.

    `stack` closes the runners. PyTorch is skipped if `module` is None. Raises UnavailableError if no runner other
    than eager PyTorch opens.
    """
    runners, skipped_by_reason = {}, defaultdict(list)
    for config in list_configs(bundle, gpu):
        if config.uses_pytorch and module is None:
            continue
        try:
            runners[config] = stack.enter_context(closing(open_runner(config, bundle, module)))
        except UnavailableError as error:
            skipped_by_reason[str(error)].append(str(config))
    notes += [f"Skipped {', '.join(names)}: {reason}" for reason, names in skipped_by_reason.items()]
    if all(config.backend == EAGER_PYTORCH for config in runners):
        raise UnavailableError("\n  ".join([f"No backend on this machine can run {bundle.path}.", *notes]))
    return runners

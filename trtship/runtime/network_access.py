"""Running a model's network without post-processing, for benchmarks and accuracy checks. None of it is thread-safe."""

from collections.abc import Callable, Sequence

from trtship.runtime.imaging.images import ImageInput
from trtship.runtime.model import Model
from trtship.runtime.pipelines.interface import NetworkPipeline


def get_network_pipeline(model: Model) -> NetworkPipeline:
    """The pipeline of `model`. Raises TypeError for a cascade or a multi-GPU model, which have several networks."""
    if not isinstance(model.pipeline, NetworkPipeline):
        raise TypeError(f"Expected a model with one network, got {model!r}.")
    return model.pipeline


def bind_network(model: Model, images: Sequence[ImageInput]) -> Callable[[], object]:
    """Preprocess `images` now, and return a function that runs only the network on them."""
    pipeline = get_network_pipeline(model)
    inputs, batch_size = [model.preprocess_input(image, False) for image in images], pipeline.max_batch
    calls = [pipeline.bind_network(inputs[start : start + batch_size]) for start in range(0, len(inputs), batch_size)]
    return lambda: [call() for call in calls]

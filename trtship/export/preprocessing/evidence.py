"""Evidence inside a model about the normalization that it expects. It is reported, and never applied by itself."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from trtship.bundle import InputSpec
from trtship.export.options import MeanStd, Normalization
from trtship.export.preprocessing.probes import probe_first_batch_norm, probe_first_weighted_layer
from trtship.export.samples import load_sample_inputs
from trtship.export.sources.loaded_model import LoadedModel

_CAFFE_RANGE = (-116.0, 139.0)  # 0 to 255 minus ImageNet's mean
_RANGE_TOLERANCE = 0.1  # a fraction of the range's length
_IDENTITY_TOLERANCE = 0.05
_MIN_VARIANCE = 1e-8
# Above this distance, no candidate explains the statistics. A factor of 2 in the input's scale gives about 0.7.
_MAX_BATCH_NORM_DISTANCE = 0.6


@dataclass(frozen=True)
class BuiltInNormalization:
    """The affine map that a model applies before its first weighted layer. Both fields are medians over channels."""

    scale: float
    offset: float

    def is_compatible(self, mean_std: MeanStd) -> bool:
        """Whether an image that is normalized with `mean_std` reaches the first layer in a conventional range."""
        actual = np.array(_compute_range(mean_std)) * self.scale + self.offset
        ranges = [*(_compute_range(choice.get_mean_std(3)) for choice in Normalization), _CAFFE_RANGE]
        return any(abs(actual - (low, high)).max() < _RANGE_TOLERANCE * (high - low) for low, high in ranges)

    def suggest_normalization(self) -> Normalization | None:
        return next((choice for choice in Normalization if self.is_compatible(choice.get_mean_std(3))), None)

    def __str__(self) -> str:
        return f"The model normalizes its own input (x * {self.scale:.3g} {self.offset:+.3g} before its first layer)"


def find_built_in_normalization(model: LoadedModel, input_spec: InputSpec) -> BuiltInNormalization | None:
    """Measure the map on constant images. Return None if it is the identity, or fits no named normalization."""
    batches = [np.full((1, *input_spec.shape), value, np.float32) for value in (0, 1)]
    layer_inputs = probe_first_weighted_layer(model, batches)
    if layer_inputs is None:
        return None
    at_zero, at_one = layer_inputs
    built_in = BuiltInNormalization(float(np.median(at_one - at_zero)), float(np.median(at_zero)))
    is_identity = max(abs(built_in.scale - 1), abs(built_in.offset)) < _IDENTITY_TOLERANCE
    return built_in if not is_identity and built_in.suggest_normalization() else None


def compute_batch_norm_distances(model: LoadedModel, input_spec: InputSpec) -> dict[Normalization, float]:
    """Compare the first BatchNorm's running statistics with those of the sample images under each normalization.

    A distance is the median over channels of the mean's error in standard deviations plus the absolute log ratio of
    the standard deviations. The result is empty if the model has no trained BatchNorm.
    """
    distances = {}
    for choice in Normalization:
        mean, std = choice.get_mean_std(input_spec.channels)
        probe = probe_first_batch_norm(model, load_sample_inputs(replace(input_spec, mean=mean, std=std)))
        if probe is None or (not probe.running_mean.any() and (probe.running_variance == 1).all()):
            return {}
        values = np.concatenate(probe.inputs).swapaxes(0, 1).reshape(len(probe.running_mean), -1)
        expected_std, actual_std = (np.sqrt(item + _MIN_VARIANCE) for item in (probe.running_variance, values.var(1)))
        errors = abs(values.mean(1) - probe.running_mean) / expected_std + abs(np.log(actual_std / expected_std))
        distances[choice] = float(np.median(errors))
    return distances


def describe_evidence(model: LoadedModel, input_spec: InputSpec) -> str:
    """Return one or two sentences on what the model suggests."""
    sentences = []
    if built_in := find_built_in_normalization(model, input_spec):
        sentences.append(f"{built_in}, which suggests --normalization {built_in.suggest_normalization()}.")
    if distances := compute_batch_norm_distances(model, input_spec):
        ranking = sorted(distances, key=distances.__getitem__)
        is_match = distances[ranking[0]] <= _MAX_BATCH_NORM_DISTANCE
        conclusion = f"suggest --normalization {ranking[0]}" if is_match else "match no choice on the sample images"
        table = ", ".join(f"{choice} {distances[choice]:.2f}" for choice in ranking)
        sentences.append(f"The first BatchNorm's running statistics {conclusion} (distances: {table}).")
    return " ".join(sentences) or "It has no built-in normalization or BatchNorm statistics that would suggest one."


def _compute_range(mean_std: MeanStd) -> tuple[float, float]:
    """Return the normalized values of black and white, as medians over channels."""
    mean, std = map(np.array, mean_std)
    return float(np.median(-mean / std)), float(np.median((1 - mean) / std))

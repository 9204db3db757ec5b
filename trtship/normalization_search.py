"""Selecting a model's normalization, and the input settings that go with it, by their accuracy on a labelled dataset.

The search is a race (successive elimination): the sample grows in rounds, and a candidate drops out once a paired
bootstrap shows it to be less accurate than the leader.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from trtship.bundle import ModelSpec, Resize
from trtship.bundle.input_spec import IMAGENET_MEAN, ChannelOrder, PadAlign
from trtship.errors import DatasetError, ExportError, ImageError, OptionError, TrtshipError
from trtship.evaluation.dataset_loading import read_dataset
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.metrics.bootstrap import run_bootstrap
from trtship.evaluation.scoring import SCORING_OPTIONS, score_results
from trtship.evaluation.tasks import get_metric_name
from trtship.export.module_outputs import run_module
from trtship.export.options import Normalization
from trtship.export.preprocessing.evidence import describe_evidence
from trtship.export.preprocessing.normalization import NORMALIZATION_REMEDY
from trtship.export.preprocessing.settings import DEFAULT_ORIGIN, InputSettings
from trtship.export.spec_inference import SpecBuilder
from trtship.progress import track_iteration
from trtship.runtime.imaging.images import RgbImage, load_rgb_image
from trtship.runtime.imaging.preprocessing import normalize_pixels, resize_image
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import Result
from trtship.types import Float64Array

log = logging.getLogger(__name__)

_SAMPLE_SIZES = (64, 128, 256, 512, 1024)
_ALTERNATIVE_SAMPLE_SIZES = _SAMPLE_SIZES[:3]
_ALTERNATIVES = {"channel_order": ChannelOrder.BGR, "resize": Resize.SQUASH, "pad_align": PadAlign.TOP_LEFT}
_MIN_Z_SCORE = 2.58  # 99% confidence, because the test is repeated in each round
_MIN_LEAD_IMAGES = 5  # the bootstrap has no variance if one candidate is always right and the other always wrong
# Without this candidate, `none` would win for a Caffe or a Keras ResNet, although it loses accuracy.
_CAFFE_OPTIONS = {"mean": IMAGENET_MEAN[::-1], "std": 1 / 255, "channel_order": ChannelOrder.BGR}


@dataclass(eq=False)
class _InputCandidate:
    """One preprocessing, and its results on the first images of the sample."""

    overrides: Mapping[str, Any]  # the `ExportOptions` fields that select it
    spec: ModelSpec | None  # None if the model fails with this preprocessing
    error: TrtshipError | None = None
    results: list[Result] = field(default_factory=list)
    accuracy: float = 0.0
    image_count: int = 0  # the size of the sample that `accuracy` was computed on

    def format_flags(self) -> str:
        words = []
        for name, value in self.overrides.items():
            values = [value] if isinstance(value, str) else [f"{number:g}" for number in np.atleast_1d(value)]
            words += [f"--{name.replace('_', '-')}", *values]
        return " ".join(words)

    def predict_image(self, module: nn.Module, image: RgbImage) -> None:
        if self.spec is None:
            return
        pixels, transform = resize_image(image, self.spec.preprocessing)
        try:
            outputs = run_module(module, normalize_pixels(pixels[None], self.spec.preprocessing), self.spec)
        except ExportError as error:
            self.spec, self.error = None, error
        else:
            self.results.append(Postprocessor(self.spec)([output[0] for output in outputs], transform, SCORING_OPTIONS))


def measure_normalization(builder: SpecBuilder, settings: InputSettings, dataset_path: Path) -> InputSettings:
    """Return `settings` with the normalization that is clearly the most accurate on a sample of the dataset.

    Then each other setting that has its default value is replaced if the alternative is clearly more accurate.

    Raises:
        ExportError: No normalization is clearly the most accurate.
        DatasetError: The dataset cannot be read.
    """
    module, candidates = builder.model.module, _list_candidates(builder, settings)
    dataset = _shuffle_dataset(read_dataset(dataset_path, _get_any_spec(candidates)))
    winner, *ties = _run_race(module, candidates, dataset, _SAMPLE_SIZES)
    tables = [_format_scores(candidates, dataset)]
    if ties:
        raise ExportError(
            "The model's input normalization is unknown, and no choice is clearly the most accurate on "
            f"{dataset_path}. {describe_evidence(builder.model, settings.input_spec)}\n{tables[0]}\n",
            remedy=f"{NORMALIZATION_REMEDY} Or add labelled images to --data.",
        )
    measured_names = {"normalization", *winner.overrides}
    for name, value in _ALTERNATIVES.items():
        if getattr(settings, f"{name}_origin") != DEFAULT_ORIGIN:
            continue
        pair = [winner, _create_candidate(builder, {**winner.overrides, name: value})]
        if pair[1].spec in (None, winner.spec):  # the alternative does not apply, or is already in use
            continue
        leaders = _run_race(module, pair, dataset, _ALTERNATIVE_SAMPLE_SIZES)
        tables.append(_format_scores(pair, dataset))
        if len(leaders) == 1:
            (winner,) = leaders
            measured_names.add(name)
    log.info(
        "The model's source records no normalization, so the choices were measured on %s:\n%s\nSelected: %s. Pass "
        "this to skip the measurement. The accuracy check uses these images too.",
        dataset_path,
        "\n\n".join(tables),
        winner.format_flags(),
    )
    origins: dict[str, Any] = {
        f"{name}_origin": "measured on --data"
        for name in measured_names
        if getattr(settings, f"{name}_origin", "") in (None, DEFAULT_ORIGIN)
    }
    input_spec = builder.resolve_settings(replace(builder.options, **winner.overrides)).input_spec
    return replace(settings, input_spec=input_spec, **origins)


def _list_candidates(builder: SpecBuilder, settings: InputSettings) -> list[_InputCandidate]:
    choices = [Normalization.NONE] if builder.model.integer_dtype else Normalization
    overrides: list[Mapping[str, Any]] = [{"normalization": choice} for choice in choices]
    input_spec = settings.input_spec
    if input_spec.is_bgr or (input_spec.channels == 3 and settings.channel_order_origin == DEFAULT_ORIGIN):
        overrides.append(_CAFFE_OPTIONS)
    return [_create_candidate(builder, values) for values in overrides]


def _create_candidate(builder: SpecBuilder, overrides: Mapping[str, Any]) -> _InputCandidate:
    try:
        input_spec = builder.resolve_settings(replace(builder.options, **overrides)).input_spec
        return _InputCandidate(overrides, builder.create_spec(input_spec))
    except (ExportError, OptionError) as error:
        return _InputCandidate(overrides, None, error)


def _get_any_spec(candidates: Sequence[_InputCandidate]) -> ModelSpec:
    """Return the spec of the first candidate that has not failed. If all have, raise the first one's error."""
    spec = next((candidate.spec for candidate in candidates if candidate.spec), None)
    if spec is None:
        assert candidates[0].error
        raise candidates[0].error
    return spec


def _shuffle_dataset(dataset: Dataset) -> Dataset:
    """Reorder the images, which are often sorted by class, so that every prefix is a random sample."""
    return _select_images(dataset, np.random.default_rng(0).permutation(len(dataset.images)).tolist())


def _select_images(dataset: Dataset, indices: Sequence[int]) -> Dataset:
    images, ground_truths = [dataset.images[i] for i in indices], [dataset.ground_truths[i] for i in indices]
    return replace(dataset, images=images, ground_truths=ground_truths)


def _run_race(
    module: nn.Module, candidates: Sequence[_InputCandidate], dataset: Dataset, sample_sizes: Sequence[int]
) -> list[_InputCandidate]:
    """Return the candidates that are not clearly less accurate than the best one, after the last round needed."""
    remaining = list(candidates)
    for sample_size in sorted({min(size, len(dataset.images)) for size in sample_sizes}):
        sample = _select_images(dataset, range(sample_size))
        _predict_sample(module, remaining, sample.images)
        _get_any_spec(remaining)
        accuracies = {item: _bootstrap_accuracy(item, sample) for item in remaining if item.spec}
        best = max(accuracies.values(), key=lambda distribution: distribution[0])
        remaining = [item for item in accuracies if not _is_clear_lead(best - accuracies[item], sample_size)]
        if len(remaining) == 1:
            break
    return remaining


def _predict_sample(module: nn.Module, candidates: Sequence[_InputCandidate], image_paths: Sequence[Path]) -> None:
    """Extend the results of each candidate to all of `image_paths`."""
    indices = range(min(len(candidate.results) for candidate in candidates), len(image_paths))
    for index in track_iteration(indices, "Measuring the normalization", len(indices)):
        try:
            image = load_rgb_image(image_paths[index])
        except ImageError as error:
            raise DatasetError(f"Cannot decode the validation image {image_paths[index]}. {error}") from None
        for candidate in candidates:
            if len(candidate.results) == index:
                candidate.predict_image(module, image)


def _bootstrap_accuracy(candidate: _InputCandidate, sample: Dataset) -> Float64Array:
    """Return the result of `run_bootstrap`, and record the accuracy in `candidate`."""
    image_count = len(sample.images)
    distribution = run_bootstrap(score_results(candidate.results[:image_count], sample).compute_accuracy, image_count)
    candidate.accuracy, candidate.image_count = float(distribution[0]), image_count
    return distribution


def _is_clear_lead(lead_distribution: Float64Array, image_count: int) -> bool:
    min_lead = max(_MIN_Z_SCORE * np.nanstd(lead_distribution[1:]), 100 * _MIN_LEAD_IMAGES / image_count)
    return bool(lead_distribution[0] >= min_lead)


def _format_scores(candidates: Sequence[_InputCandidate], dataset: Dataset) -> str:
    """Return one line per candidate. One that dropped out early has a smaller sample."""
    metric_name = get_metric_name(dataset.task)
    return "\n".join(
        f"  {item.accuracy:5.1f} {metric_name} on {item.image_count:4} images: {item.format_flags()}"
        if item.spec
        else f"  failed: {item.format_flags()} ({item.error and item.error.reason})"
        for item in sorted(candidates, key=lambda item: (-item.image_count, -item.accuracy))
    )

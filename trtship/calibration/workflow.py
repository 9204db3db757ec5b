"""The `calibrate` and `check` commands: sampling images, quantizing, and validating accuracy."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from trtship.bundle import (
    AccuracyCheck,
    Bundle,
    BundleWriter,
    ModelSpec,
    Precision,
    QuantizationTarget,
    get_model_filename,
    update_bundle,
)
from trtship.calibration.calibration_set import CalibrationSet, sample_calibration_set, sample_validation_images
from trtship.calibration.calibrator import add_int8_graphs
from trtship.calibration.options import DEFAULT_IMAGE_COUNT, Method
from trtship.errors import CalibrationError, OptionError, parse_choice
from trtship.evaluation.checks.budget import AccuracyBudget
from trtship.evaluation.checks.validation_set import (
    MIN_VALIDATION_IMAGES,
    ValidationSet,
    create_validation_set,
    split_validation_set,
)
from trtship.evaluation.checks.validator import report_checks, validate_accuracy
from trtship.evaluation.dataset_loading import read_dataset
from trtship.graphs.compare import find_layer_mismatches, format_layer_mismatches
from trtship.runtime.imaging.images import load_rgb_image
from trtship.runtime.imaging.preprocessing import create_input_tensor
from trtship.types import StrPath

log = logging.getLogger(__name__)

_MIN_AGREEMENT = 0.5  # an INT8 graph with a lower agreement with FP32 is rejected
_REFERENCE_ONLY_IMAGE_COUNT = 64


@dataclass(frozen=True)
class CalibrationJob:
    """The inputs of a calibration, read and validated before export or quantization starts."""

    calibration_set: CalibrationSet | None  # None for an accuracy check without quantization
    validation_set: ValidationSet
    method: Method
    budget: AccuracyBudget

    @classmethod
    def from_options(
        cls,
        spec: ModelSpec,
        images: StrPath | None,
        data: StrPath | None,
        *,
        count: int,
        seed: int,
        method: Method,
        budget: AccuracyBudget,
    ) -> Self:
        """Sample the calibration set from `images`, and read the labelled dataset `data`. At least one is required."""
        dataset = None if data is None else read_dataset(Path(data), spec)
        calibration_set = None
        if images is not None:
            calibration_set = sample_calibration_set(Path(images), count, seed, dataset.images if dataset else ())
        if dataset:
            validation_set = create_validation_set(
                dataset, calibration_set.to_record(method) if calibration_set else None
            )
        else:
            assert calibration_set
            validation_set = _create_unlabelled_validation_set(calibration_set)
        return cls(calibration_set, validation_set, method, budget)

    def run(self, writer: BundleWriter, build_engines: Callable[[], None] = lambda: None) -> None:
        """Quantize the model, unless it is prequantized, and record its accuracy checks.

        `build_engines` is called before each accuracy check, so that the check can run on the engines.
        """
        calibration_set = self.calibration_set
        if calibration_set and writer.is_prequantized():
            log.info("The model is prequantized, so its scales are kept. The images are used only to check accuracy.")
            calibration_set = None
        if calibration_set:
            add_int8_graphs(writer, calibration_set, self.method, self.budget)
        build_engines()
        validate_accuracy(writer, self.validation_set, self.budget)
        if calibration_set and any(map(_is_drop_underestimated, writer.manifest.checks)):
            search_dataset, validation_set = split_validation_set(self.validation_set)
            log.info(
                "The measured accuracy drop exceeds the label-free estimate. Repeating the layer search with %d "
                "labelled images, and validating on the rest.",
                len(search_dataset.images),
            )
            add_int8_graphs(writer, calibration_set, self.method, self.budget, search_dataset)
            build_engines()
            validate_accuracy(writer, validation_set, self.budget)
        self._record_checks(writer)

    def _record_checks(self, writer: BundleWriter) -> None:
        """Copy the INT8 checks' results to the calibration record, if the bundle has one."""
        record = writer.read_calibration_record()
        if record is None:
            return
        graph_records = dict(record.graphs)
        for accuracy_check in writer.manifest.checks:
            if accuracy_check.precision == Precision.INT8:
                self._validate_agreement(writer, accuracy_check)
                graph_records[accuracy_check.backend] = replace(
                    graph_records[accuracy_check.backend],
                    agreement=accuracy_check.agreement,
                    simulated=accuracy_check.simulated,
                )
        overlap = tuple(path.name for path in self.validation_set.excluded_duplicates)
        writer.add_calibration_record(replace(record, graphs=graph_records, duplicate_images=overlap))

    def _validate_agreement(self, writer: BundleWriter, accuracy_check: AccuracyCheck) -> None:
        """Raise CalibrationError, naming the first mismatched layers, if the agreement is below `_MIN_AGREEMENT`."""
        agreement = accuracy_check.agreement
        if agreement is not None and agreement < _MIN_AGREEMENT:
            filename = get_model_filename(Precision.INT8, accuracy_check.backend)
            image = load_rgb_image(self.validation_set.images[0])
            batch = create_input_tensor(image, writer.manifest.description.preprocessing)
            mismatches = find_layer_mismatches(
                writer.read(get_model_filename(Precision.FP32)), writer.read(filename), batch
            )
            raise CalibrationError(
                f"INT8 calibration failed: {filename} has {agreement:.0%} agreement with FP32; expected at least "
                f"{_MIN_AGREEMENT:.0%}. Nothing was written.{format_layer_mismatches(mismatches)}",
                remedy="Try --method max, or convert without --calibration and use FP16.",
            )


def calibrate(
    bundle: StrPath,
    images: StrPath,
    *,
    data: StrPath | None = None,
    count: int = DEFAULT_IMAGE_COUNT,
    seed: int = 0,
    method: str = Method.AUTO,
    max_drop: float | None = None,
    confidence: float | None = None,
) -> Bundle:
    """Add INT8 graphs to a bundle, or replace them, and check their accuracy. No GPU is needed.

    The most sensitive layers are excluded from quantization until the estimated accuracy drop is within `max_drop`.
    Engines built from replaced graphs are removed. A prequantized model keeps its scales, and is only checked.

    Args:
        bundle: The bundle directory, which is updated atomically.
        images: A directory or a dataset of images that are representative of production inputs. Labels are not needed.
        data: A labelled dataset to measure the accuracy drop on. Without it, the drop is estimated on 16 to 64
            held-out images, which requires at least 32 distinct `images`.
        count: The maximum number of calibration images, from 1 to 16,384.
        seed: The seed for sampling `images`.
        method: How activation ranges are selected: "auto", "mse", "entropy", "percentile" or "max".
        max_drop: The accuracy budget: the maximum drop against FP32, in points of the task's metric. The default is
            0.5 for top-1 and multi-label mAP, 0.3 for mAP50-95, and 2 (percent RMS error) for raw outputs.
        confidence: The confidence threshold at which scores and recall are compared with FP32's. The default is 0.25
            for detection and 0.5 for classification.

    Returns:
        The updated bundle. `manifest.checks` has the result for each backend and precision.

    Raises:
        OptionError: An option has an invalid value.
        BundleError: The bundle is missing, corrupt or not writable.
        DatasetError: `images` or `data` cannot be read.
        CalibrationError: No image is valid, no layer is quantizable, an FP32 activation is not finite, or an INT8
            graph has less than 50% agreement with FP32. The bundle is unchanged.
        BudgetError: `max_drop` was passed, and a check missed it or INT8 was rejected on every backend. The bundle is
            still updated, and does not default to a rejected precision.
    """
    calibration_method, budget = parse_choice(Method, method), AccuracyBudget(max_drop, confidence)
    with update_bundle(bundle) as writer:
        previous_engines = writer.manifest.engines
        job = CalibrationJob.from_options(
            writer.manifest.description, images, data, count=count, seed=seed, method=calibration_method, budget=budget
        )
        job.run(writer)
    for engine in previous_engines:
        if engine not in writer.manifest.engines:
            command = writer.format_command("build", f"--target sm{engine.sm}")
            log.warning(
                "Removed %s, which was built from the previous graph. To rebuild it, run: %s", engine.file, command
            )
    return report_checks(Bundle.open(bundle), budget)


def check(
    bundle: StrPath,
    images: StrPath | None = None,
    *,
    data: StrPath | None = None,
    max_drop: float | None = None,
    confidence: float | None = None,
) -> Bundle:
    """Check a bundle's accuracy against FP32 on this machine's backends, and update its default precisions.

    No graph is changed. Duplicates of calibration images are excluded. Pass exactly one of `images` and `data`.
    A check that ran on a backend that this machine lacks is kept, and judged against the same budget as the others.

    Args:
        bundle: The bundle directory, which is updated atomically.
        images: A directory of unlabelled images. The accuracy drop is estimated on a sample of up to 576.
        data: A labelled dataset to measure the accuracy drop on.
        max_drop: The accuracy budget: the maximum drop against FP32, in points of the task's metric. The default is
            that of the previous check, or the task's default if there was none.
        confidence: The confidence threshold at which scores and recall are compared with FP32's. The default is that
            of the previous check, or the task's default if there was none.

    Returns:
        The updated bundle. `manifest.checks` has the result for each backend and precision.

    Raises:
        OptionError: Both or neither of `images` and `data` were passed, or an option has an invalid value.
        BundleError: The bundle is missing, corrupt or not writable.
        DatasetError: `images` or `data` cannot be read, or contains only calibration images.
        CalibrationError: No file in `images` is a valid image.
        BudgetError: `max_drop` was passed, and a check missed it or the lowest precision was rejected on every
            backend. The bundle is still updated, and does not default to a rejected precision.
    """
    if (images is None) == (data is None):
        raise OptionError(
            f"Expected exactly one of images and data, got {'neither' if images is None else 'both'}.",
            remedy="Pass either a directory of images, or a labelled dataset with --data.",
        )
    requested_budget = AccuracyBudget(max_drop, confidence)
    with update_bundle(bundle) as writer:
        budget = requested_budget
        if writer.manifest.checks:
            # ONNX Runtime's check is never retained from another machine, so it has the most recent settings.
            previous_check = writer.manifest.find_check(QuantizationTarget.ONNXRUNTIME, Precision.INT8)
            previous_check = previous_check or writer.manifest.checks[0]
            budget = AccuracyBudget(
                previous_check.budget if max_drop is None else max_drop, confidence or previous_check.confidence
            )
        source = (
            sample_validation_images(Path(images or ""))
            if data is None
            else read_dataset(Path(data), writer.manifest.description)
        )
        validate_accuracy(writer, create_validation_set(source, writer.read_calibration_record()), budget)
    return report_checks(Bundle.open(bundle), requested_budget)


def _create_unlabelled_validation_set(calibration_set: CalibrationSet) -> ValidationSet:
    """Use the held-out images, or the calibration images if none were held out."""
    calibration_paths = [image.path for image in calibration_set.images]
    if held_out_paths := [image.path for image in calibration_set.held_out_images]:
        return ValidationSet(held_out_paths, reference_only_images=calibration_paths[:_REFERENCE_ONLY_IMAGE_COUNT])
    return ValidationSet(calibration_paths, is_held_out=False)


def _is_drop_underestimated(accuracy_check: AccuracyCheck) -> bool:
    """Whether the measured INT8 drop exceeds the budget although the label-free estimate met it.

    The estimate must also be below the drop's 95% interval, so that sampling noise does not trigger a second search.
    """
    is_measured = accuracy_check.fp32 is not None and accuracy_check.images >= 2 * MIN_VALIDATION_IMAGES
    return (
        accuracy_check.precision == Precision.INT8
        and is_measured
        and accuracy_check.drop > accuracy_check.budget >= accuracy_check.estimate
        and accuracy_check.low > accuracy_check.estimate
    )

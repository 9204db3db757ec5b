"""The `convert` workflow: export, calibration, engine build and accuracy check in one atomic bundle write."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from trtship.bundle import Bundle
from trtship.calibration.options import DEFAULT_IMAGE_COUNT, Method
from trtship.calibration.workflow import CalibrationJob
from trtship.engines.builder import build_engines, raise_failures
from trtship.engines.targets import DEFAULT_MAX_BATCH, can_build_locally, resolve_build_config
from trtship.errors import OptionError, parse_choice
from trtship.evaluation.checks.budget import AccuracyBudget
from trtship.evaluation.checks.validator import report_checks
from trtship.export.export_source import open_source
from trtship.export.exporter import export_bundle
from trtship.export.options import ExportOptions
from trtship.export.sources.registry import ModelSource
from trtship.normalization_search import measure_normalization
from trtship.types import StrPath

log = logging.getLogger(__name__)


def convert(
    model: ModelSource,
    output: StrPath,
    *,
    calibration: StrPath | None = None,
    data: StrPath | None = None,
    max_drop: float | None = None,
    confidence: float | None = None,
    count: int = DEFAULT_IMAGE_COUNT,
    seed: int = 0,
    method: str = Method.AUTO,
    target: str | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    **export_options: Any,
) -> Bundle:
    """Export a model to a bundle, calibrate INT8, build TensorRT engines and check the accuracy.

    Args:
        model: A `torch.nn.Module`, a checkpoint from `train`, a YOLO `.pt`, `.onnx` or `.pt2` file, `timm/NAME`,
            `torchvision/NAME` or `file.py:factory`.
        output: The bundle directory to write. An existing bundle is replaced atomically.
        calibration: A directory of representative images. INT8 calibration requires it.
        data: A labelled dataset for the accuracy check. Without it, the accuracy drop is estimated on images held
            out from `calibration`. If the normalization is neither given nor recorded by the source, the choices are
            measured on this dataset.
        max_drop: The maximum accuracy drop from FP32, in points. The default depends on the task: 0.5 top-1 for a
            classifier, 0.3 mAP50-95 for a detector.
        confidence: The application's confidence threshold, at which scores and recall are compared with FP32. The
            default is 0.25 for a detector and 0.5 for a classifier.
        count: The maximum number of calibration images.
        seed: The random seed for sampling the calibration images.
        method: The calibration method: `auto`, `mse`, `entropy`, `percentile` or `max`.
        target: The GPU to build engines for, such as `rtx2080ti` or `sm75`. The default is this machine's GPU. With
            neither, no engine is built.
        max_batch: The engines' maximum batch size.
        **export_options: Settings that override the model's metadata. `weights` is a checkpoint for the architecture,
            `size` the input size in pixels (an integer, `"HxW"` or a pair), `task` one of `classify`, `multi-label`,
            `detect` and `raw`, `labels` the class names (a sequence, a mapping between index and name, or a text, JSON
            or YAML file), and `resize` one of `crop`, `squash` and `letterbox`. `normalization` is one of `imagenet`,
            `unit` (0 to 1), `symmetric` (-1 to 1) and `none` (0 to 255); alternatively, `mean` and `std` normalize
            values from 0 to 1, with one value or one per channel. `channel_order` is `rgb` or `bgr`, `pad_value` the
            letterbox padding from 0 to 255, and `pad_align` `center` or `top-left`. `box_format` is the encoding of a
            detector's boxes, and `boxes_last` whether its output is (batch, values, boxes). `trust_code` allows loading
            a model file that can execute code.

    Returns:
        The bundle that was written.

    Raises:
        OptionError: An option is invalid.
        ExportError: The model cannot be loaded or exported, its normalization is unknown, or the exported graph fails
            the parity check.
        DatasetError: `calibration` or `data` cannot be read.
        CalibrationError: Calibration did not produce a usable INT8 model.
        BudgetError: An explicit `max_drop` was not met. The bundle is still written.
        BuildError: TensorRT cannot build for `target`.
        IncompleteBuildError: An engine failed to build or to verify. The rest of the bundle is still written.
        BundleError: `output` exists and is not a bundle, or cannot be written.
    """
    options, calibration_method = ExportOptions(**export_options), parse_choice(Method, method)
    budget = AccuracyBudget(max_drop, confidence)
    has_images = calibration is not None or data is not None
    if budget != AccuracyBudget() and not has_images:
        raise OptionError(
            "--max-drop and --confidence require images for the accuracy check.", remedy="Add --calibration or --data."
        )
    build_config = resolve_build_config(target, max_batch) if target is not None or can_build_locally() else None
    selector = None if data is None else partial(measure_normalization, dataset_path=Path(data))
    source = open_source(model, output, options, selector)
    job, build_failures = None, list[str]()
    if has_images:
        job = CalibrationJob.from_options(
            source.manifest.description,
            calibration,
            data,
            count=count,
            seed=seed,
            method=calibration_method,
            budget=budget,
        )
    image_paths = [image.path for image in job.calibration_set.images] if job and job.calibration_set else []
    with export_bundle(source, image_paths) as writer:

        def add_engines() -> None:
            if build_config:
                build_failures[:] = build_engines(writer, build_config)

        if job:
            job.run(writer, add_engines)
        else:
            add_engines()
    if not build_config:
        log.info(
            "No engine was built, because this machine has no GPU or no TensorRT. To build for another GPU, run: %s",
            writer.format_command("build", "--target rtx2080ti"),
        )
    try:
        return report_checks(Bundle.open(output), budget)
    finally:
        raise_failures(build_failures, writer)

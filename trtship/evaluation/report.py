"""`evaluate`: the metrics of a bundle on a labelled dataset."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trtship.bundle import Bundle
from trtship.errors import OptionError
from trtship.evaluation.dataset_loading import read_dataset
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.inference import predict_all
from trtship.evaluation.metrics.class_report import ClassReport, ThresholdTargets
from trtship.evaluation.scoring import SCORING_OPTIONS, score_results
from trtship.evaluation.tasks import resolve_confidence_threshold
from trtship.evaluation.tasks.interface import DatasetScores
from trtship.runtime.loading import open_model
from trtship.types import StrPath


@dataclass(frozen=True)
class ConfusionCell:
    """A nonzero cell of the confusion matrix.

    Attributes:
        truth: The ground truth class id, or None for a false positive on the background.
        predicted: The predicted class id, or None for ground truth that no prediction matched.
        count: The number of images for a classifier, or of boxes for a detector.
    """

    truth: int | None
    predicted: int | None
    count: int


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a model on a labelled dataset, as `evaluate` returns them.

    Attributes:
        model: The backend, precision and device that ran the model.
        labels: The model's class names, indexed by class id.
        images: The number of images that were scored.
        confidence: The threshold at which precision, recall and the confusion matrix were computed. None for a
            single-label classifier, where they count the top-1 prediction.
        metrics: The overall metrics by name, from 0 to 100: `top-1` and `top-5` for a classifier, `mAP` for a
            multi-label classifier, or `mAP50-95` and `mAP50` for a detector, and the macro-averaged `precision` and
            `recall`.
        classes: A `ClassReport` for each class that has ground truth.
        confusion: The nonzero cells of the confusion matrix, in descending order of count.
        skipped_boxes: The number of annotated boxes that were not scored because they have no area.
    """

    model: str
    labels: tuple[str, ...]
    images: int
    confidence: float | None
    metrics: dict[str, float]
    classes: list[ClassReport]
    confusion: list[ConfusionCell]
    skipped_boxes: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Convert the evaluation to JSON-serializable types.

        Returns:
            The object that `trtship evaluate --json` prints.
        """
        return asdict(self)


def evaluate(
    bundle: StrPath,
    data: StrPath,
    *,
    precision: str = "auto",
    backend: str = "auto",
    device: str | int = "auto",
    confidence: float | None = None,
    min_precision: float | None = None,
    min_recall: float | None = None,
    exact: bool = False,
) -> Evaluation:
    """Measure a bundle's accuracy on a labelled dataset, overall and per class.

    Args:
        bundle: The path of the bundle.
        data: The path of the dataset: one directory per class, COCO JSON, Pascal VOC XML, or YOLO text with or
            without a `data.yaml`. If it has several splits, the validation split is used, or else the test split.
        precision: `"fp32"`, `"fp16"`, `"int8"` or `"auto"`, as for `load`.
        backend: `"tensorrt"`, `"openvino"`, `"onnxruntime"` or `"auto"`, as for `load`.
        device: `"cpu"`, `"cuda"`, a GPU index or `"auto"`, as for `load`.
        confidence: The threshold for precision, recall and the confusion matrix, above 0 and at most 1. The default
            is 0.25 for a detector and 0.5 for a multi-label classifier. A single-label classifier ignores it.
        min_precision: A target precision, above 0 and at most 1. `ClassReport.for_precision` gives the threshold that
            reaches it for each class.
        min_recall: A target recall, above 0 and at most 1. `ClassReport.for_recall` gives the threshold that reaches
            it for each class.
        exact: Whether to disable the optimizations that can change results slightly, as for `load`.

    Returns:
        The overall metrics, the per-class metrics and the confusion matrix.

    Raises:
        OptionError: An option has an invalid value.
        BundleError: The bundle is missing or corrupt.
        DatasetError: The dataset is missing or invalid, its classes do not match the model's, prediction fails for
            one of its images, or the model's task is `raw`.
        UnavailableError: The requested backend, precision or device cannot run on this machine.
    """
    for flag, value in (("--confidence", confidence), ("--min-precision", min_precision), ("--min-recall", min_recall)):
        if value is not None and not 0 < value <= 1:
            raise OptionError(
                f"{flag} must be greater than 0 and at most 1, got {value}.",
                remedy=f"Pass a fraction, such as {flag} 0.9.",
            )
    opened_bundle = Bundle.open(bundle)
    spec = opened_bundle.manifest.description
    dataset = read_dataset(Path(data), spec)
    with open_model(opened_bundle, precision, backend, device, exact=exact) as model:
        scores = score_results(predict_all(model, dataset.images, SCORING_OPTIONS, "Scoring"), dataset)
    targets = ThresholdTargets(resolve_confidence_threshold(spec.task, confidence), min_precision, min_recall)
    return create_evaluation(str(model.choice), scores, dataset, spec.labels, targets)


def create_evaluation(
    model_name: str, scores: DatasetScores, dataset: Dataset, labels: tuple[str, ...], targets: ThresholdTargets
) -> Evaluation:
    """Build an `Evaluation` from the result of `score_results` on `dataset`."""
    report = scores.create_report(labels, targets)
    metrics = {
        **report.metrics,
        "precision": float(np.mean([class_report.precision or 0 for class_report in report.classes])),
        "recall": float(np.mean([class_report.recall for class_report in report.classes])),
    }
    confusion = [ConfusionCell(*class_pair, count) for class_pair, count in report.confusion.most_common() if count]
    return Evaluation(
        model_name,
        labels,
        len(dataset.images),
        report.confidence,
        metrics,
        report.classes,
        confusion,
        dataset.skipped_box_count,
    )

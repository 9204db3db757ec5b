"""The options and the result types of a prediction."""

import json
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from trtship.errors import ImageError, NonFiniteError, OptionError
from trtship.runtime.result_schema import ClassJson, ResultJson
from trtship.types import Float32Array, IndexArray

MAX_CANDIDATES = 30_000  # the number of boxes per image that NMS considers
ALL_CLASSES = 1 << 30  # a `top_k` that selects every class


@dataclass(frozen=True)
class PredictOptions:
    """The options of a prediction. A model ignores those that do not apply to its task.

    Attributes:
        confidence: The score, from 0 to 1, that a detection must exceed.
        iou: The NMS threshold, from 0 to 1. A box is suppressed if its IoU with a higher-scoring box of the same class
            exceeds it.
        max_detections: The maximum number of boxes per image, from 1 to 30,000.
        multi_label: Whether one box may be returned for several classes.
        top_k: The number of classes that a classifier returns. A multi-label classifier also returns every other
            class whose score exceeds `confidence`.
    """

    confidence: float = 0.25
    iou: float = 0.45
    max_detections: int = 300
    multi_label: bool = False
    top_k: int = 5

    def __post_init__(self) -> None:
        for name, value in (("confidence", self.confidence), ("iou", self.iou)):
            if not 0 <= value <= 1:
                raise OptionError(
                    f"{name} must be a fraction from 0 to 1, got {value}.",
                    remedy=f"The default is {getattr(PredictOptions, name)}.",
                )
        if not 1 <= self.max_detections <= MAX_CANDIDATES:
            raise OptionError(f"max_detections must be from 1 to {MAX_CANDIDATES}, got {self.max_detections}.")
        if self.top_k < 1:
            raise OptionError(f"top_k must be at least 1, got {self.top_k}.")


@dataclass(frozen=True, eq=False)
class ScoredPredictions:
    """The base of `Classes` and `Detections`: parallel arrays in descending order of confidence.

    Attributes:
        confidence: The score of each prediction, shaped (n,).
        class_id: The index of each prediction's class in `class_names`, shaped (n,).
        class_names: The names of all of the model's classes.
    """

    confidence: Float32Array
    class_id: IndexArray
    class_names: tuple[str, ...] = field(repr=False)

    def __len__(self) -> int:
        return len(self.confidence)

    @property
    def labels(self) -> list[str]:
        """The class name of each prediction."""
        return [self.class_names[index] for index in self.class_id]

    def _serialize_classes(self) -> list[ClassJson]:
        return [
            {"confidence": round(confidence, 5), "class_id": index, "label": self.class_names[index]}
            for confidence, index in zip(self.confidence.tolist(), self.class_id.tolist(), strict=True)
        ]


@dataclass(frozen=True, eq=False)
class Classes(ScoredPredictions):
    """A classifier's top classes, in descending order of confidence. `labels` gives their names.

    Attributes:
        confidence: The probability of each class, shaped (n,).
        class_id: The index of each class in `class_names`, shaped (n,).
        class_names: The names of all of the model's classes.
    """

    def to_dict(self) -> ResultJson:
        """Convert the result to its JSON form.

        Returns:
            A dictionary whose "classes" key lists each class's "confidence", "class_id" and "label".
        """
        return {"classes": self._serialize_classes()}


@dataclass(frozen=True)
class Screening:
    """The decision of a cascade's classifier for one image.

    Attributes:
        score: The sum of the probabilities of `Screen.labels`.
        passed: Whether `score` exceeded `Screen.threshold`, so that the detector ran.
    """

    score: float
    passed: bool


@dataclass(frozen=True, eq=False)
class Detections(ScoredPredictions):
    """A detector's boxes, in descending order of confidence. `labels` gives their class names.

    Attributes:
        confidence: The score of each box, shaped (n,).
        class_id: The index of each box's class in `class_names`, shaped (n,).
        class_names: The names of all of the model's classes.
        xyxy: Each box as x1, y1, x2, y2, shaped (n, 4), in pixels of the original image after EXIF orientation.
        candidates: The number of boxes that exceeded the confidence threshold, before NMS.
        screen: The classifier's decision if the model is a cascade, and otherwise None.
    """

    xyxy: Float32Array
    candidates: int
    screen: Screening | None = None

    @property
    def candidates_dropped(self) -> int:
        """The number of lowest-scoring candidates that exceeded the limit of 30,000 inputs to NMS."""
        return max(0, self.candidates - MAX_CANDIDATES)

    def to_dict(self) -> ResultJson:
        """Convert the result to its JSON form.

        Returns:
            A dictionary whose "detections" key lists each box's "xyxy", "confidence", "class_id" and "label". It has
            "candidates_dropped" if that is nonzero, and "screen" if the model is a cascade.
        """
        boxes = self.xyxy.astype(np.float64).round(2).tolist()
        rows = zip(boxes, self._serialize_classes(), strict=True)
        content: ResultJson = {"detections": [{"xyxy": box, **row} for box, row in rows]}
        if self.candidates_dropped:
            content["candidates_dropped"] = self.candidates_dropped
        if self.screen:
            content["screen"] = {"score": round(self.screen.score, 5), "passed": self.screen.passed}
        return content


@dataclass(frozen=True, eq=False)
class Tensors:
    """The result of a model whose task is "raw".

    Attributes:
        outputs: The network's outputs in graph order, without the batch axis.
    """

    outputs: tuple[Float32Array, ...]

    def to_dict(self) -> ResultJson:
        """Convert the result to its JSON form.

        Returns:
            A dictionary whose "tensors" key holds each output as nested lists.
        """
        return {"tensors": [output.tolist() for output in self.outputs]}


@dataclass(frozen=True)
class Failure:
    """The error that a stream yields in place of one image's result.

    Attributes:
        kind: A stable identifier of the cause, such as "truncated" or "not_finite".
        message: The cause and the remedy.
    """

    kind: str
    message: str

    @classmethod
    def from_error(cls, error: ImageError | NonFiniteError) -> Self:
        """Convert one image's exception to a Failure.

        Args:
            error: The exception.

        Returns:
            A Failure with the kind and the message of `error`.
        """
        return cls(error.kind, str(error))

    def format_with_index(self, index: int) -> str:
        """Format the failure for a protocol whose errors are plain text.

        Args:
            index: The image's index in its request.

        Returns:
            The index, the kind and the message.
        """
        return f"Image {index}, {self.kind}: {self.message}"

    def to_dict(self) -> ResultJson:
        """Convert the failure to its JSON form.

        Returns:
            A dictionary whose "error" key holds "kind" and "message".
        """
        return {"error": {"kind": self.kind, "message": self.message}}


ScoredResult = Classes | Detections
Result = ScoredResult | Tensors
Outcome = Result | NonFiniteError  # a non-finite output fails its image, and not the rest of the batch


def format_json_line(source: str | None, result: Result | Failure | None) -> str:
    """One image's JSON Lines row, without the newline. With `result=None`, the row has only "source"."""
    row: ResultJson = {"source": source} if result is None else {"source": source, **result.to_dict()}
    return json.dumps(row)

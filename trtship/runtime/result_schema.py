"""The JSON form of a result: the return types of `to_dict`, from which the OpenAPI document is generated."""

from typing import Any, TypedDict


class ClassJson(TypedDict):
    confidence: float
    class_id: int
    label: str


class DetectionJson(ClassJson):
    xyxy: list[float]


class ScreeningJson(TypedDict):
    score: float
    passed: bool


class ErrorJson(TypedDict):
    kind: str
    message: str


class ResultJson(TypedDict, total=False):
    """Exactly one of detections, classes, tensors and error is present."""

    source: str | None
    detections: list[DetectionJson]
    candidates_dropped: int
    screen: ScreeningJson
    classes: list[ClassJson]
    tensors: list[Any]
    error: ErrorJson

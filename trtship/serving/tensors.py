"""Results as named tensors. `trtship serve` and the Triton ensemble share them, so one client works with both.

Each task has one function that lists its output tensors, and one entry in `_TASK_OUTPUTS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtship.bundle import ModelSpec, Task
from trtship.runtime.results import Result

_DTYPES: dict[str, Any] = {"BOOL": np.bool_, "INT32": np.dtype("<i4"), "FP32": np.dtype("<f4"), "BYTES": np.object_}


@dataclass(frozen=True)
class TensorMetadata:
    name: str
    datatype: str  # an Open Inference Protocol data type
    shape: tuple[int, ...]  # -1 is a dynamic dimension. Axis 0 is the batch axis.

    def to_dict(self) -> dict[str, object]:
        return {"name": self.name, "datatype": self.datatype, "shape": self.shape}


@dataclass(frozen=True)
class ResultTensor(TensorMetadata):
    extract_value: Callable[[Any], Any]  # returns one result's slice of the tensor
    pad_value: object = 0

    def stack_results(self, results: Sequence[Result]) -> NDArray[Any]:
        """Build the tensor for a batch. If axis 1 is dynamic, it is padded with `pad_value` to the longest result."""
        values, dtype = [self.extract_value(result) for result in results], _DTYPES[self.datatype]
        if self.shape[1:2] != (-1,):
            return np.array(values, dtype)
        array = np.full((len(values), max(map(len, values)), *self.shape[2:]), self.pad_value, dtype)
        for rows, value in zip(array, values, strict=True):
            rows[: len(value)] = value
        return array


IMAGE_INPUT = TensorMetadata("image", "BYTES", (-1,))


def _list_classification_outputs(spec: ModelSpec) -> list[ResultTensor]:
    return [
        ResultTensor("count", "INT32", (-1,), len),
        ResultTensor("confidence", "FP32", (-1, -1), lambda result: result.confidence),
        ResultTensor("class_id", "INT32", (-1, -1), lambda result: result.class_id, -1),
        ResultTensor("label", "BYTES", (-1, -1), lambda result: [label.encode() for label in result.labels], b""),
    ]


def _list_detection_outputs(spec: ModelSpec) -> list[ResultTensor]:
    return [
        *_list_classification_outputs(spec),
        ResultTensor("xyxy", "FP32", (-1, -1, 4), lambda result: result.xyxy),
        ResultTensor("candidates_dropped", "INT32", (-1,), lambda result: result.candidates_dropped),
    ]


def _list_raw_outputs(spec: ModelSpec) -> list[ResultTensor]:
    def create_tensor(index: int, name: str) -> ResultTensor:
        return ResultTensor(name, "FP32", (-1, *spec.outputs[name]), lambda result: result.outputs[index])

    return [create_tensor(index, name) for index, name in enumerate(spec.outputs)]


_TASK_OUTPUTS: dict[Task, Callable[[ModelSpec], list[ResultTensor]]] = {
    Task.CLASSIFY: _list_classification_outputs,
    Task.MULTI_LABEL: _list_classification_outputs,
    Task.DETECT: _list_detection_outputs,
    Task.RAW: _list_raw_outputs,
}

_CASCADE_OUTPUTS = [
    ResultTensor("screen_score", "FP32", (-1,), lambda result: result.screen.score),
    ResultTensor("screen_passed", "BOOL", (-1,), lambda result: result.screen.passed),
]


def list_result_tensors(spec: ModelSpec, *, is_cascade: bool = False) -> list[ResultTensor]:
    """The output tensors of `spec.task`, followed by the screening classifier's if `is_cascade`."""
    return [*_TASK_OUTPUTS[spec.task](spec), *(_CASCADE_OUTPUTS if is_cascade else ())]

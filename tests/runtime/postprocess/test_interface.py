"""Every task's implementation of the runtime's task interface."""

import numpy as np
import pytest

from tests.networks import HEAD
from trtship.bundle import DecodedBoxHead, DflHead, InputSpec, ModelSpec, MultiLabelHead, RawHead, Task
from trtship.errors import NonFiniteError
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.parity import flatten_outputs
from trtship.runtime.postprocess import Postprocessor, get_postprocessor_type
from trtship.runtime.results import PredictOptions

INPUT_SPEC = InputSpec.for_yolo(64)
HEADS = [None, MultiLabelHead(), RawHead(((2, 3),)), HEAD, DflHead((8, 16), 4), DecodedBoxHead(5, True, False)]
SPECS = [ModelSpec(("a", "b"), INPUT_SPEC, head) for head in HEADS]


def postprocess_constant(spec, value):
    outputs = [np.full(shape, value, np.float32) for shape in spec.outputs.values()]
    return Postprocessor(spec)(outputs, create_identity_transform(INPUT_SPEC), PredictOptions())


def test_specs_cover_every_task():
    assert {spec.task for spec in SPECS} == set(Task)


@pytest.mark.parametrize("spec", SPECS)
def test_postprocessor_returns_declared_result_type(spec):
    assert type(postprocess_constant(spec, 0.5)) is get_postprocessor_type(spec).result_type


@pytest.mark.parametrize("spec", SPECS)
def test_postprocessor_raises_on_nan_output(spec):
    with pytest.raises(NonFiniteError):
        postprocess_constant(spec, np.nan)


@pytest.mark.parametrize("boxes_last", [False, True])
def test_flatten_outputs_separates_decoded_boxes_from_scores(boxes_last):
    spec = ModelSpec(("a", "b"), INPUT_SPEC, DecodedBoxHead(5, boxes_last, False))
    rows = np.tile(np.float32([9, 9, 9, 9, 0.5, 0.5]), (1, 5, 1))
    boxes, scores = flatten_outputs([rows.mT if boxes_last else rows], spec)
    assert (boxes.tolist(), scores.tolist()) == ([[9] * 20], [[0.5] * 10])

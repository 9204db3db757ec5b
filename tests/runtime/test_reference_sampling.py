"""Which output values a bundle's reference outputs keep."""

import numpy as np
import pytest

from trtship.bundle import DecodedBoxHead, DflHead, InputSpec, ModelSpec
from trtship.runtime.reference import ReferenceOutputs

LABELS = tuple(map(str, range(80)))


def create_reference(head):
    spec, rng = ModelSpec(LABELS, InputSpec.for_yolo(64), head), np.random.default_rng(0)
    outputs = [rng.random((1, *shape), np.float32) for shape in spec.outputs.values()]
    images = [np.zeros(spec.preprocessing.image_shape, np.uint8)]
    return ReferenceOutputs.from_network(images, lambda _: outputs, spec), outputs, spec


def test_reordered_rows_of_detr_sized_output_are_matched():
    reference, (boxes,), spec = create_reference(DecodedBoxHead(boxes=300, boxes_last=False, objectness=False))
    assert reference.compute_error(lambda _: [boxes[:, ::-1]], spec) < 1e-6


@pytest.mark.parametrize("head", [DecodedBoxHead(boxes=2100, boxes_last=True, objectness=False), DflHead((8,), 16)])
def test_large_outputs_and_grid_outputs_are_sampled(head):
    assert create_reference(head)[0].values[-1].shape == (1, 4096)

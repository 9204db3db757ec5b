"""Every decoder of a `DecodedBoxHead` gives the same boxes in every format."""

import numpy as np
import pytest
import torch

from tests.box_encoding import create_cell_boxes, encode_boxes
from trtship.benchmarks.tasks.detection import DetectionBenchmarkTask
from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import NonFiniteError
from trtship.evaluation.tasks.detection import DetectionEstimator
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import PredictOptions

INPUT_SPEC = InputSpec.for_yolo((64, 96))
TRANSFORM = create_identity_transform(INPUT_SPEC)


@pytest.mark.parametrize("class_index", [False, True])
@pytest.mark.parametrize("box_format", BoxFormat)
def test_numpy_eager_and_estimator_decode_each_format(box_format, class_index):
    boxes = create_cell_boxes(64, 96)
    boxes[27] = expected_box = [20, 12, 50, 28]
    scores = np.zeros((len(boxes), 2), np.float32)
    scores[27] = [0.9, 1] if class_index else [0.1, 0.9]
    outputs = [np.hstack([encode_boxes(boxes, box_format, 64, 96), scores])[None]]
    strides = (8, 16, 32) if box_format == "yolox" else ()
    head = DecodedBoxHead(len(boxes), False, False, box_format, class_index, strides=strides)
    spec, options = ModelSpec(("a", "b"), INPUT_SPEC, head), PredictOptions()
    for (result,) in (
        Postprocessor(spec).process_batch(outputs, [TRANSFORM], options),
        DetectionBenchmarkTask().postprocess_outputs([torch.from_numpy(outputs[0])], spec, [TRANSFORM], options),
    ):
        assert (result.labels, result.confidence.tolist()) == (["b"], [pytest.approx(0.9)])
        np.testing.assert_allclose(result.xyxy, [expected_box], atol=1e-4)
    summary = DetectionEstimator(spec).summarize_outputs(outputs)
    np.testing.assert_allclose(summary.boxes, [expected_box], atol=1e-4)
    assert summary.scores[0, 1] == pytest.approx(0.9)


@pytest.mark.parametrize(("nms", "expected_count"), [(True, 1), (False, 2)])
def test_final_boxes_are_not_suppressed_again(nms, expected_count):
    rows = np.float32([[[10, 10, 30, 50, 0.9, 0], [13, 10, 33, 50, 0.8, 0], [0, 0, 0, 0, 0, -1]]])
    spec = ModelSpec(("a", "b"), INPUT_SPEC, DecodedBoxHead(3, False, False, BoxFormat.XYXY, True, nms))
    (result,) = Postprocessor(spec).process_batch([rows], [TRANSFORM], PredictOptions())
    (eager,) = DetectionBenchmarkTask().postprocess_outputs([torch.tensor(rows)], spec, [TRANSFORM], PredictOptions())
    assert len(result) == len(eager) == expected_count


def test_class_index_without_label_is_an_error():
    spec = ModelSpec(("a", "b"), INPUT_SPEC, DecodedBoxHead(1, False, False, BoxFormat.XYXY, True))
    with pytest.raises(NonFiniteError):
        Postprocessor(spec)([np.float32([[10, 10, 30, 50, 0.9, 2]])], TRANSFORM, PredictOptions())

import numpy as np

from tests.networks import HEAD
from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec
from trtship.runtime.imaging.preprocessing import compute_resize_transform
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import PredictOptions

INPUT_SPEC = InputSpec.for_yolo(64)
IDENTITY_TRANSFORM = compute_resize_transform(64, 64, INPUT_SPEC)


def test_anchor_head_decodes_to_original_coordinates():
    spec = ModelSpec(("a", "b"), INPUT_SPEC, HEAD)
    outputs = [np.full(shape, -20, np.float32) for shape in spec.outputs.values()]
    outputs[0][3, 5, 7:] = [0, 0, 0, 0, 20, -20, 0]  # row 3, column 5, the 24x20 anchor
    detections = Postprocessor(spec)(outputs, compute_resize_transform(128, 96, INPUT_SPEC), PredictOptions())
    assert detections.to_dict() == {
        "detections": [{"xyxy": [64, 20, 112, 60], "confidence": 0.5, "class_id": 1, "label": "b"}]
    }


def test_multi_label_returns_one_box_per_class():
    postprocessor = Postprocessor(ModelSpec(("a", "b"), INPUT_SPEC, DecodedBoxHead(1, False, False)))
    row = [np.array([[9, 9, 4, 4, 0.5, 0.75]], np.float32)]
    assert postprocessor(row, IDENTITY_TRANSFORM, PredictOptions()).labels == ["b"]
    assert postprocessor(row, IDENTITY_TRANSFORM, PredictOptions(multi_label=True)).labels == ["b", "a"]


def test_detections_report_candidates_over_limit():
    rows = np.tile(np.array([9, 9, 4, 4, 0.5], np.float32), (30_005, 1))
    detections = Postprocessor(ModelSpec(("a",), INPUT_SPEC, DecodedBoxHead(len(rows), False, False)))(
        [rows], IDENTITY_TRANSFORM, PredictOptions()
    )
    assert (len(detections), detections.to_dict()["candidates_dropped"]) == (1, 5)

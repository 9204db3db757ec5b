"""The NMS kernels against NumPy, in each box format."""

import numpy as np
import pytest

from tests.box_encoding import create_cell_boxes, encode_boxes
from tests.runtime.cuda import test_kernels
from trtship.bundle import DecodedBoxHead
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import NonFiniteError

pytestmark = test_kernels.pytestmark
SIZE = (64, 96)


@pytest.mark.parametrize("box_format", BoxFormat)
def test_kernels_decode_each_format(box_format):
    rng, boxes = np.random.default_rng(0), create_cell_boxes(*SIZE)
    values = encode_boxes(boxes + rng.uniform(-2, 2, (2, *boxes.shape)), box_format, *SIZE)
    rows = np.concatenate([values, rng.random((2, len(boxes), 4))], axis=2)
    head = DecodedBoxHead(len(boxes), False, True, box_format, strides=(8, 16, 32) if box_format == "yolox" else ())
    with test_kernels.compare_with_numpy(head, class_count=3, size=SIZE) as (run_batch, _):
        assert len(run_batch([rows], multi_label=True, iou=0.2)[0]) > 20


@pytest.mark.parametrize(("boxes_last", "nms"), [(False, False), (True, True)])
def test_kernels_read_class_indices(boxes_last, nms):
    rng, boxes = np.random.default_rng(1), create_cell_boxes(*SIZE)
    table = np.column_stack([boxes, rng.random(len(boxes)), rng.integers(0, 3, len(boxes))])
    rows = np.stack([table, table])
    rows[1, 5, 4:] = 0.9, 3
    head = DecodedBoxHead(len(boxes), boxes_last, False, BoxFormat.XYXY, class_index=True, nms=nms)
    with test_kernels.compare_with_numpy(head, class_count=3, size=SIZE) as (run_batch, _):
        result, invalid = run_batch([rows.mT if boxes_last else rows], iou=0.1)
    assert isinstance(invalid, NonFiniteError) and set(result.class_id) == {0, 1, 2}
    assert (len(result) < (table[:, 4] > 0.25).sum()) == nms

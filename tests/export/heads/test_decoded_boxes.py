"""Determining a detector's box format from options, metadata and its outputs."""

import numpy as np
import onnx
import onnx.parser
import pytest

import trtship
from tests.box_encoding import create_cell_boxes, encode_boxes
from tests.synthetic_images import create_noise
from trtship.bundle import InputSpec
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import ExportError, OptionError
from trtship.export.export_source import open_source
from trtship.export.heads.box_evidence import SampleOutputs
from trtship.export.heads.decoded_boxes import infer_decoded_box_head
from trtship.export.options import ExportOptions

LABELS = ("fire", "smoke")
FINAL_ROWS = [[10, 20, 30, 50, 0.9, 0], [40, 4, 60, 14, 0.02, 1], *[[1, 1, 5, 5, 0.01, 0]] * 8]
GRIDLESS_FORMATS = [box_format for box_format in BoxFormat if box_format != "yolox"]


def infer_head(rows, size=64, labels=LABELS, metadata=None, **options):
    """`rows` is a constant output, or a function from one (channels, height, width) input to its output."""
    compute_rows = rows if callable(rows) else lambda _: rows
    samples = SampleOutputs(lambda batch: np.float32([compute_rows(batch[0])]), InputSpec.for_yolo(size))
    return infer_decoded_box_head(samples, labels, ExportOptions(**options), metadata or {})


def create_pixel_detector(box_format):
    """Return a function that puts a box around the reddest pixel, so that its output follows the image."""

    def compute_rows(image):
        y, x = np.unravel_index((image[0] - image[2] + 0.01 * image[1]).argmax(), image.shape[1:])
        box = encode_boxes([[x - 4, y - 6, x + 5, y + 7]], box_format, *image.shape[1:])
        return np.vstack([[*box[0], 0.9, 0.1], np.zeros((8, 6))])

    return compute_rows


def save_constant_model(path, rows, **metadata):
    shape = ", ".join(map(str, np.shape(rows)))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        detector (float[1, 3, 64, 64] x) => (float[1, {shape}] y) <int64[1] axis = {{1}}, float zero = {{0}}> {{
            pooled = GlobalAveragePool(x)
            mean = ReduceMean<keepdims = 0>(pooled, axis)
            zeros = Mul(mean, zero)
            y = Add(zeros, rows)
        }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(rows), "rows"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def convert_and_predict(path, **options):
    bundle = trtship.convert(path, path.parent / "b", task="detect", labels=LABELS, normalization="unit", **options)
    detections = trtship.load(bundle.path, device="cpu", backend="onnxruntime").predict(create_noise(0, 64, 64))
    return detections.labels, detections.xyxy.round(1).tolist(), detections.confidence.astype(float).round(2).tolist()


@pytest.mark.parametrize("size", [(96, 96), (64, 128)])
@pytest.mark.parametrize("box_format", BoxFormat)
def test_dense_head_format_is_inferred_without_detections(box_format, size):
    boxes = encode_boxes(create_cell_boxes(*size), box_format, *size)
    head = infer_head(np.hstack([boxes, np.full((len(boxes), 3), 0.01)]), size)
    assert (head.box_format, head.objectness, head.class_index, head.nms) == (box_format, True, False, True)


@pytest.mark.parametrize("box_format", GRIDLESS_FORMATS)
def test_sparse_head_format_is_inferred_from_mirrored_images(box_format):
    assert infer_head(create_pixel_detector(box_format), 128).box_format == box_format


@pytest.mark.parametrize(
    "metadata", [{"end2end": "True"}, {"args": "{'batch': 1, 'nms': True}"}, {"stride": "32", "task": "detect"}]
)
@pytest.mark.parametrize("class_count", [1, 2, 80])
def test_metadata_identifies_rows_of_final_boxes(metadata, class_count):
    head = infer_head(np.zeros((300, 6)), labels=("a",) * class_count, metadata=metadata)
    assert (head.box_format, head.class_index, head.nms) == ("xyxy", True, False)


def test_class_index_rows_with_duplicates_are_suppressed():
    assert infer_head([FINAL_ROWS[0]] * 3 + FINAL_ROWS[1:], box_format="xyxy").nms
    assert not infer_head(FINAL_ROWS, box_format="xyxy").nms


def test_centre_size_rows_with_zero_scores_have_no_class_index():
    assert not infer_head([[20, 20, 8, 8, 0.9, 0]] * 4, box_format="cxcywh").class_index
    assert not infer_head([[20, 20, 8, 8, 0, 1]] * 4, box_format="cxcywh").class_index


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([[10, 20, 30, 44, 0.9, 0.1]] * 4, {}, "fit cxcywh, xyxy, xywh, yxyx; expected exactly one"),
        ([[30, 30, 8, 8, 0.9, 0.1]] * 4, {"box_format": "xyxy"}, "xyxy contradicts .* fit cxcywh, xywh"),
        ([[0.5, 0.5, 0.2, 0.2, 0.9, 0.1]] * 4, {"box_format": "cxcywh"}, "fit cxcywh-normalized"),
        (create_pixel_detector("xyxy"), {"box_format": "yxyx", "size": 128}, "which fit xyxy"),
        (FINAL_ROWS, {"box_format": "yolox"}, "one row for each cell .* got 10 rows"),
        ([[10, 20, 30, 50, 0.9, 2]] * 4, {}, "class indices are from 2 to 2; with 2 labels"),
        ([[10, 20, 30, 50, 1, 0.9]] * 4, {"box_format": "xyxy"}, "a class index and then a score"),
        (FINAL_ROWS, {"metadata": {"stride": "32", "task": "obb"}}, "task='obb'"),
    ],
)
def test_ambiguous_or_contradictory_output_is_refused(rows, options, message):
    with pytest.raises(ExportError, match=message):
        infer_head(rows, **options)


def test_unknown_box_format_lists_the_choices():
    with pytest.raises(OptionError, match="cxcywh, xyxy"):
        infer_head(FINAL_ROWS, box_format="corners")


def test_two_class_nms_free_file_converts_with_metadata_or_remedy(tmp_path):
    expected = (["fire"], [[10, 20, 30, 50]], [0.9])
    assert convert_and_predict(save_constant_model(tmp_path / "m.onnx", FINAL_ROWS, end2end="True")) == expected
    path = save_constant_model(tmp_path / "m.onnx", FINAL_ROWS)
    with pytest.raises(ExportError, match=r"Pass --box-format .* xyxy \(left, top, right, bottom\)"):
        convert_and_predict(path)
    assert convert_and_predict(path, box_format="xyxy") == expected


def test_undecoded_yolox_file_converts(tmp_path):
    rows = np.tile([0.5, 0.5, -0.2, 0.1, 0.001, 0.1, 0.1], (84, 1))
    rows[19] = 0.5, 0.5, np.log(2), np.log(2), 0.95, 0.95, 0.01
    assert convert_and_predict(save_constant_model(tmp_path / "m.onnx", rows)) == (["fire"], [[20, 12, 36, 28]], [0.9])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"normalization": "none"}, ("bgr", "top-left")),
        ({"normalization": "none", "channel_order": "rgb", "pad_align": "center"}, ("rgb", "center")),
        ({"normalization": "imagenet"}, ("rgb", "center")),
    ],
)
def test_yolox_preprocessing_replaces_only_defaults(tmp_path, options, expected):
    path = save_constant_model(tmp_path / "m.onnx", np.tile([0.5, 0.5, -0.2, 0.1, 0.001, 0.1, 0.1], (84, 1)))
    source = open_source(path, tmp_path / "b", ExportOptions(task="detect", labels=LABELS, **options))
    input_spec = source.manifest.description.preprocessing
    assert (input_spec.channel_order, input_spec.pad_align) == expected


def test_output_with_extra_unit_axis_is_accepted(tmp_path):
    path = save_constant_model(tmp_path / "m.onnx", [[FINAL_ROWS]], end2end="True")
    model = onnx.load(path)
    del model.graph.output[0].type.tensor_type.shape.dim[0]
    onnx.save(model, path)
    assert convert_and_predict(path) == (["fire"], [[10, 20, 30, 50]], [0.9])

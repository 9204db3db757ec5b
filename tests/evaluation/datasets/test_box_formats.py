"""Pascal VOC, YOLO text and COCO JSON, in the layouts and text encodings that annotation tools write."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from trtship.bundle import DecodedBoxHead, InputSpec, ModelSpec
from trtship.errors import DatasetError
from trtship.evaluation.dataset_loading import read_dataset

DETECTOR_SPEC = ModelSpec(("no", "fire", "fumée"), InputSpec.for_yolo(64), DecodedBoxHead(1, False, False))
FIRE_BOX, SMOKE_BOX = (1, 20, 10, 60, 30), (2, 100, 50, 200, 100)  # class id and xyxy


def write_files(directory, files):
    """`files` maps relative paths to text, to bytes, or to None for a 200x100 JPEG."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(path, "JPEG")
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def read_boxes(path):
    dataset = read_dataset(path, DETECTOR_SPEC)
    return {
        image.stem: [tuple(row) for row in np.column_stack([truth.class_id, truth.xyxy.round(3)]).tolist()]
        for image, truth in zip(dataset.images, dataset.ground_truths, strict=True)
    }


def format_voc_object(name="fire", box=FIRE_BOX[1:], extra_xml=""):
    coordinates = "".join(
        f"<{tag}>{value}</{tag}>" for tag, value in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object>\n<name>{name}</name>{extra_xml}<bndbox>{coordinates}</bndbox></object>\n"


def format_voc_xml(*objects, width=200, filename="a.jpg"):
    size = f"<size><width>{width}</width><height>100</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{size}{''.join(objects)}</annotation>\n"


YOLO_TEXT = "1 0.2 0.2 0.2 0.2\n0 0.75 0.75 0.5 0.5\n"
CLASS_LIST = "fumée\nfire\n"
VOC_XML = format_voc_xml(format_voc_object(), format_voc_object("fumée", SMOKE_BOX[1:]))
COCO_JSON = json.dumps(
    {
        "images": [{"id": 7, "file_name": "a.jpg"}],
        "categories": [{"id": 1, "name": "fire"}, {"id": 2, "name": "fumée"}],
        "annotations": [
            {"image_id": 7, "category_id": 1, "bbox": [20, 10, 40, 20]},
            {"image_id": 7, "category_id": 2, "bbox": [100, 50, 100, 50]},
        ],
    },
    indent=1,
    ensure_ascii=False,
)
YAML_NAMES = "names:\n  0: fumée\n  1: fire\n"
TRAINING_FILES = {"train/images/z.jpg": None, "train/labels/z.txt": ""}
LAYOUTS = {
    "yolo-labelimg": {"a.jpg": None, "a.txt": YOLO_TEXT, "classes.txt": CLASS_LIST},
    "yolo-label-studio": {
        "images/a.jpg": None,
        "labels/a.txt": YOLO_TEXT,
        "classes.txt": CLASS_LIST,
        "notes.json": "{}",
    },
    "yolo-nested-splits": {
        "images/val2017/a.jpg": None,
        "images/train2017/z.jpg": None,
        "labels/val2017/a.txt": YOLO_TEXT,
        "classes.txt": CLASS_LIST,
    },
    "yolo-uppercase": {"Images/a.JPG": None, "Labels/A.TXT": YOLO_TEXT, "Classes.txt": CLASS_LIST},
    "yolo-roboflow": {
        "valid/images/a.jpg": None,
        "valid/labels/a.txt": YOLO_TEXT,
        "data.yaml": f"train: ../train/images\nval: ../valid/images\n{YAML_NAMES}",
        **TRAINING_FILES,
    },
    "yolo-stale-path": {
        "images/val/a.jpg": None,
        "labels/val/a.txt": YOLO_TEXT,
        "my.yml": f"path: C:\\sets\\fire\nval: images\\val\n{YAML_NAMES}",
    },
    "yolo-image-list": {
        "images/a.jpg": None,
        "images/z.jpg": None,
        "labels/a.txt": YOLO_TEXT,
        "val.txt": "./images/a.jpg\n",
        "data.yaml": "val: val.txt\nnames: [fumée, fire]",
    },
    "voc-labelimg": {"a.jpg": None, "a.xml": VOC_XML, "unlabelled.jpg": None},
    "voc-devkit": {
        "JPEGImages/a.jpg": None,
        "JPEGImages/z.jpg": None,
        "Annotations/a.xml": VOC_XML,
        "Annotations/z.xml": format_voc_xml(),
        "ImageSets/Main/val.txt": "a\n",
    },
    "voc-splits": {"valid/a.jpg": None, "valid/a.XML": VOC_XML, "train/z.jpg": None, "train/z.xml": format_voc_xml()},
    "coco-splits": {"valid/a.jpg": None, "valid/_annotations.coco.json": COCO_JSON, "train/z.jpg": None},
}
TEXT_ENCODERS = {
    "UTF-8": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "extra-whitespace": lambda text: ("\n" + text.replace("\n", "  \n") + "\n\n").encode(),
    "uppercase-names": lambda text: text.replace("fumée", "FUMÉE").encode(),
}


@pytest.mark.parametrize("encoder_name", TEXT_ENCODERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_read_dataset_supports_layout_and_encoding(tmp_path, layout, encoder_name):
    files = {name: text and TEXT_ENCODERS[encoder_name](text) for name, text in LAYOUTS[layout].items()}
    assert read_boxes(write_files(tmp_path, files)) == {"a": [FIRE_BOX, SMOKE_BOX]}


@given(
    values=st.tuples(*[st.integers(300, 700)] * 2, *[st.integers(1, 500)] * 2),
    number_format=st.sampled_from(["{:g}", "{:.6f}", "{:+.4f}", "{:.3e}", "{:.3E}"]),
    separators=st.sampled_from(
        [(" ", "."), ("\t", "."), ("   ", "."), (",", "."), (", ", "."), (";", ","), (" ", ",")]
    ),
)
def test_yolo_reader_parses_number_formats_and_delimiters(tmp_path_factory, values, number_format, separators):
    delimiter, decimal_separator = separators
    fields = (number_format.format(value / 1000).replace(".", decimal_separator) for value in (1000, *values))
    row = delimiter.join(fields)
    x, y, half_width, half_height = np.array(values) * [0.2, 0.1, 0.1, 0.05]
    files = {"a.jpg": None, "a.txt": f" {row} # checked", "classes.txt": CLASS_LIST}
    (box,) = read_boxes(write_files(tmp_path_factory.mktemp("yolo"), files))["a"]
    assert box == pytest.approx((1, x - half_width, y - half_height, x + half_width, y + half_height), abs=1e-3)


def test_yolo_reader_handles_clipping_duplicates_polygons_and_missing_files(tmp_path, caplog):
    annotations = {
        "out of bounds": "2 0.75 0.75 0.5002 0.5002",
        "duplicate": "1 0.2 0.2 0.2 0.2\r\n1 0.20 0.2 0.2 0.2\r\n",
        "polygon": "2 0.5 0.5 1.0001 0.7 0.6 1",
        "empty": "",
    }
    write_files(tmp_path, {f"labels/{name}.txt": text for name, text in annotations.items()})
    assert read_boxes(write_files(tmp_path, {f"images/{name}.jpg": None for name in (*annotations, "missing")})) == {
        "out of bounds": [(2, 99.98, 49.99, 200, 100)],
        "duplicate": [FIRE_BOX],
        "polygon": [SMOKE_BOX],
        "empty": [],
        "missing": [],
    }
    assert "its class ids are assumed to be the model's" in caplog.text


def test_yolo_reader_applies_exif_orientation_and_loads_names_as_strings(tmp_path):
    (exif := Image.Exif())[0x0112] = 6  # Orientation: rotate by 90 degrees
    Image.new("RGB", (100, 200)).save(tmp_path / "a.jpg", exif=exif)
    write_files(tmp_path, {"a.txt": "0 0.2 0.2 0.2 0.2", "data.yaml": "names: [no]"})
    assert read_boxes(tmp_path / "data.yaml") == {"a": [(0, *FIRE_BOX[1:])]}


def list_annotation_errors(path):
    with pytest.raises(DatasetError) as exception_info:
        read_boxes(path)
    return str(exception_info.value).replace(f"{path}/", "").split("\n  ")[1:]


def test_yolo_reader_lists_all_errors_with_file_and_line(tmp_path):
    files = {
        "a.txt": f"{YOLO_TEXT}1 40 20 40 20",
        "b.txt": "5 .5 .5 .1 .1\n\nfire .5 .5 .1 .1\n0 .5 .5 .1 .1 .9\n0 .5 .5 0 .1\n0.5 .5 .5 .1 .1",
    }
    assert list_annotation_errors(
        write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "classes.txt": CLASS_LIST, **files})
    ) == [
        "a.txt, line 3: coordinates must be normalized to [0, 1], got 40. "
        "Divide pixel coordinates by the image's width and height.",
        "b.txt, line 1: class id 5 is not among the dataset's 2 class names. Add its name to data.yaml or classes.txt.",
        "b.txt, line 3: the class id must be a finite number, got 'fire'.",
        "b.txt, line 4: expected a class id followed by x, y, width and height or by a polygon, got 6 values. "
        "Remove any confidence, angle, track id or keypoint columns.",
        "b.txt, line 6: the class id must be an integer from 0 to 1048575, got 0.5.",
    ]


def test_voc_reader_accepts_labelimg_variants(tmp_path):
    part = "<part><name>flame</name><bndbox><xmin>1</xmin></bndbox></part>"
    annotations = {
        "no size": format_voc_xml(format_voc_object(), width=0),
        "no object": format_voc_xml(),
        "image (2)": format_voc_xml(
            format_voc_object(" Fire ", ("60.0", " 30 ", "20,0", "1e1"), part), filename="no size.jpg"
        ),
        "with difficult": format_voc_xml(
            format_voc_object(extra_xml="<difficult>1</difficult>"), format_voc_object("fumée", (100, 50, 201, 103))
        ),
        "uppercase": format_voc_xml(format_voc_object()).upper(),
    }
    write_files(tmp_path, {f"Annotations/{name}.xml": text for name, text in annotations.items()})
    write_files(
        tmp_path, {"Annotations/old name.xml": format_voc_xml(format_voc_object(), filename="C:\\images\\renamed.png")}
    )
    write_files(tmp_path, {f"JPEGImages/{name}.jpg": None for name in (*annotations, "renamed")})
    expected = {name: [FIRE_BOX] for name in (*annotations, "renamed")} | {
        "no object": [],
        "with difficult": [FIRE_BOX, SMOKE_BOX],
    }
    assert read_boxes(tmp_path) == read_boxes(tmp_path / "Annotations") == expected
    assert read_dataset(tmp_path, DETECTOR_SPEC).ground_truths[-1].ignored.tolist() == [True, False]


def test_voc_reader_lists_all_errors_with_file_and_object(tmp_path):
    annotations = {
        "a": VOC_XML[:-20],
        "b": format_voc_xml(
            format_voc_object(box=("", 1, 2, 3)), format_voc_object(), format_voc_object(box=(300, 1, 400, 9))
        ),
        "c": format_voc_xml(format_voc_object(box=(0.1, 0.1, 0.5, 0.5)), format_voc_object(box=(1, 1, "1,200", 9))),
        "d": format_voc_xml(format_voc_object(), width=400),
        "e": '<!DOCTYPE a [<!ENTITY e SYSTEM "d.xml">]><annotation>&e;</annotation>',
    }
    write_files(
        tmp_path,
        {f"{name}.jpg": None for name in annotations} | {f"{name}.xml": text for name, text in annotations.items()},
    )
    expected_prefixes = [
        "a.xml: the file is not well-formed XML",
        "b.xml, object 1: <xmin> is missing or empty",
        "b.xml, object 3: <bndbox> (300, 1, 400, 9) has no area inside the 200x100 image",
        "c.xml, object 1: <bndbox> must be in pixels, got the normalized coordinates (0.1, 0.1, 0.5, 0.5)",
        "c.xml, object 2: <xmax> has the ambiguous value '1,200'",
        "d.xml: <size> is 400x100, but d.jpg is 200x100",
        "e.xml: the file is not well-formed XML",
        "f.xml: ",
    ]
    errors = list_annotation_errors(write_files(tmp_path, {"f.xml": format_voc_xml(filename="gone.jpg")}))
    assert [error[: len(prefix)] for error, prefix in zip(errors, expected_prefixes, strict=True)] == expected_prefixes


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": None}, "contains no detection annotations"),
        ({"a.jpg": None, "a.txt": ""}, "contains no annotations"),
        ({"a.jpg": None, "a.txt": "3 .5 .5 .1 .1"}, "uses class id 3, but the model's class ids are 0 to 2"),
        ({"a.jpg": None, "a.txt": YOLO_TEXT, "classes.txt": ""}, "class id 1 is not among the dataset's 0 class names"),
        ({"a.jpg": None, "a.txt": YOLO_TEXT, "data.yaml": ""}, "the top level is not a mapping"),
        ({"a.jpg": None, "data.yaml": "names: [a\nval: ."}, "line 2 is not valid YAML"),
        (
            {"train/images/a.jpg": None, "data.yaml": f"val: valid/images\n{YAML_NAMES}"},
            "refers to 'valid/images', which does not exist in",
        ),
    ],
)
def test_read_dataset_reports_cause_for_invalid_dataset(tmp_path, files, message):
    with pytest.raises(DatasetError, match=message):
        read_boxes(write_files(tmp_path, files))

"""Labels as mappings and as indexed, JSON or YAML files."""

import json

import numpy as np
import pytest

from trtship.errors import ExportError
from trtship.export.labels import ClassLabels, read_labels

NAMES = ("cat", "sea lion", "no")


def read_file_labels(tmp_path, text, filename="labels.txt", encoding="utf-8"):
    (tmp_path / filename).write_bytes(text.encode(encoding))
    return read_labels(tmp_path / filename)


@pytest.mark.parametrize(
    "labels",
    [
        {2: "no", 0: "cat", 1: "sea lion"},
        {"2": "no", "0": "cat", "1": "sea lion"},
        {"no": 2, "cat": 0, "sea lion": np.int64(1)},
        {"no": "2", "cat": "0", "sea lion": "1"},
        np.array(NAMES),
        dict.fromkeys(NAMES).keys(),
    ],
)
def test_mapping_indices_define_the_order(labels):
    assert read_labels(labels).names == NAMES


def test_numeric_names_keep_their_indices():
    assert read_labels({"0": 0, "2": 1, "1": 2}).names == ("0", "2", "1")
    assert read_labels({1: "0", 2: "1", 0: "2"}).names == ("2", "0", "1")
    assert read_labels({0: 10, 1: 20}).names == read_labels([10, 20]).names == ("10", "20")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (set(NAMES), "labels is a set, which defines no class order"),
        (3, "defines no class order"),
        ({0: "cat", 2: "dog"}, "has no class index 1; expected each index from 0 to 1"),
        ({"cat": 0, "dog": 0}, "repeats the class index 0"),
        ({1: "cat", 2: "dog"}, "from 1 to 2.*Subtract 1"),
        ({0: 1, 1: 2, 2: 0}, "maps numbers to numbers"),
        ({"cat": "dog"}, "expected all keys or all values to be class indices"),
        ({0: "cat", 1: " "}, "expected a class name"),
        (["cat", None], "contains None"),
        ({}, "No class names"),
    ],
)
def test_unordered_or_incomplete_labels_are_rejected(labels, message):
    with pytest.raises(ExportError, match=message):
        read_labels(labels)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("filename", "text"),
    [
        *(
            ("labels.txt", "".join(f"{line_format.format(index, NAMES[index])}\r\n" for index in (2, 0, 1)))
            for line_format in ("{}: {}", "{},{}", "{} {}", "{}\t{}", "{};{};;", '"{}","{}"', "{1},{0}", "{1} {0}")
        ),
        ("labels.txt", "# classes\n00. cat\n01. sea lion\n02. no"),
        ("labels.csv", "sep=,\nclass_id,class_name\n0,cat\n,\n1,sea lion\n2,no"),
        ("labels.txt", json.dumps(NAMES, indent=1)),
        ("labels.txt", "{1: 'sea lion',\n 0: 'cat',\n 2: 'no'}"),
        ("labels.json", '{"no": 2, "cat": 0, "sea lion": 1}'),
        ("labels.json", json.dumps([{"id": index, "name": NAMES[index]} for index in (2, 0, 1)])),
        ("config.json", '{"depths": [2], "id2label": {"1": "sea lion", "0": "cat", "2": "no"}}'),
        ("data.yaml", "nc: 3\nnames: [cat, sea lion, no]"),
        ("data.yaml", "val: images\nnames:\n\t2: no\n\t0: cat  # comment\n\t1: sea lion"),
    ],
)
def test_indexed_and_structured_files_give_the_same_names(tmp_path, filename, text, encoding):
    assert read_file_labels(tmp_path, text, filename, encoding).names == NAMES


@pytest.mark.parametrize(
    "names",
    [
        ("7 up", "cola", "3d printer"),
        ("30 km/h", "20 km/h"),
        ("1 euro", "2 euro"),
        ("0 stars", "1 star", "2 stars"),
        ("stage 1", "stage 2"),
        ("16:9", "4:3"),
        ("ratio 16:9", "ratio 4:3"),
        ("1,000 yen", "5,000 yen"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("1", "0", "10"),
        ("0_normal", "1_defect"),
        ("[unknown]", "#1"),
    ],
)
def test_names_with_digits_or_commas_are_unchanged(tmp_path, names):
    assert read_file_labels(tmp_path, "\n".join(names)).names == names


def test_indexed_wordnet_ids_are_separated_from_names(tmp_path):
    expected = ClassLabels(("tench, Tinca",), ("n01440764",))
    assert read_file_labels(tmp_path, '{"0": ["n01440764", "tench, Tinca"]}') == expected
    assert read_file_labels(tmp_path, "0: n01440764 tench, Tinca") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 cat\n2 dog", "from 1 to 2"),
        ("0 cat\n2 dog", "no class index 1"),
        ("1: cat\n5: dog", "no class index 0"),
        ("0,cat\n0,dog", "repeats the class index 0"),
        ('{"0": "cat", "0": "dog"}', "repeats the class index 0"),
        ("names:\n  0: cat\n  0: dog", "repeats the class index 0"),
        ("Animals\n0: cat\n1: dog", "none in 'Animals'"),
        ("{'cat', 'dog'}", "is a set"),
        ('["cat", "dog"', "not a valid JSON"),
    ],
)
def test_ambiguous_files_are_rejected(tmp_path, text, message):
    with pytest.raises(ExportError, match=message):
        read_file_labels(tmp_path, text)


def test_json_list_keeps_numbers_in_names(tmp_path):
    assert read_file_labels(tmp_path, '["1 euro", "2 cents"]').names == ("1 euro", "2 cents")

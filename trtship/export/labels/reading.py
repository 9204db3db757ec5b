"""Reads class labels from a sequence, a mapping, or a text, JSON or YAML file."""

import ast
import json
import os
import re
from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from trtship.errors import ExportError, summarize_exception
from trtship.export.labels.class_labels import FORMAT_REMEDY, ClassLabels
from trtship.export.labels.indices import order_by_index
from trtship.export.labels.lines import parse_lines
from trtship.types import StrPath

LabelSource = StrPath | Sequence[str] | Mapping[int, str] | Mapping[str, int]

_MAX_FILE_BYTES = 16 << 20
_SYNSET_LINE_PATTERN = re.compile(r"(n\d{8})\s+(.+)")
# The entries that hold the labels in a data.yaml, a Hugging Face config.json, a checkpoint's metadata or COCO JSON.
_LABEL_KEYS = ("names", "id2label", "label2id", "class_to_idx", "labels", "label_names", "classes", "categories")


class _Entries(list[tuple[Any, Any]]):
    """The key-value pairs of a mapping. Unlike a dict, it keeps a key that a file repeats."""


def read_labels(labels: LabelSource) -> ClassLabels:
    """Return the class names in the order of the model's outputs. Every name may be prefixed by its WordNet id.

    Args:
        labels: A sequence of names, a mapping from index to name or from name to index, or a file. A file has one
            class per line, with or without its index, or a JSON, YAML or Python list or mapping.

    Raises:
        ExportError: `labels` has no order, its indices are not 0 to n - 1, or the file cannot be parsed.
    """
    if isinstance(labels, str | os.PathLike):
        source = f"The labels file {labels}"
        value = _parse_file(Path(labels), source)
    else:
        source, value = "labels", labels
    names = tuple(_list_names(value, source))
    if not names:
        raise ExportError(f"No class names found in {labels}.", remedy=FORMAT_REMEDY)
    matches = [match for name in names if (match := _SYNSET_LINE_PATTERN.fullmatch(name))]
    if len(matches) == len(names):
        return ClassLabels(tuple(match[2] for match in matches), tuple(match[1] for match in matches))
    return ClassLabels(names)


def _parse_file(path: Path, source: str) -> object:
    text = _read_text(path, source).strip()
    try:
        if path.suffix.lower() in (".yaml", ".yml") or re.search(r"^names *:", text, re.MULTILINE):
            # The node graph has every scalar as a string, so a class named `no` or `007` is not converted.
            return _convert_yaml_node(yaml.compose(text.expandtabs(2), yaml.BaseLoader))
        if path.suffix.lower() == ".json" or re.match(r"\{\s*[\"'\d]|\[\s*[\"'{]", text):
            with suppress(json.JSONDecodeError):
                return json.loads(text, object_pairs_hook=_Entries)
            return _convert_python_node(ast.parse(text, mode="eval").body)
    except (yaml.YAMLError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise ExportError(
            f"{source} is not a valid JSON, YAML or Python list or mapping: {summarize_exception(error)}.",
            remedy=FORMAT_REMEDY,
        ) from None
    return parse_lines(text, source)


def _read_text(path: Path, source: str) -> str:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ExportError(f"{source} exceeds {_MAX_FILE_BYTES >> 20} MiB.", remedy=FORMAT_REMEDY)
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))  # UTF-8, UTF-16 or UTF-32, with or without a BOM
    except OSError as error:
        raise ExportError(f"Cannot read the labels file {path}: {error.strerror}.", remedy="Check the path.") from None
    except UnicodeDecodeError:
        raise ExportError(f"{source} is not valid UTF-8.", remedy=FORMAT_REMEDY) from None


def _convert_yaml_node(node: yaml.Node | None) -> object:
    if isinstance(node, yaml.MappingNode):
        return _Entries((key.value, _convert_yaml_node(value)) for key, value in node.value)
    if isinstance(node, yaml.SequenceNode):
        return list(map(_convert_yaml_node, node.value))
    return node.value if node else []


def _convert_python_node(node: ast.expr) -> object:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return _Entries((key and ast.literal_eval(key), _convert_python_node(value)) for key, value in pairs)
    return ast.literal_eval(node)


def _list_names(value: object, source: str) -> list[str]:
    if isinstance(value, Mapping):
        value = _Entries(value.items())
    if isinstance(value, _Entries):
        sections = {str(key).lower(): item for key, item in value if isinstance(item, list | tuple | Mapping)}
        if key := next((key for key in _LABEL_KEYS if key in sections), None):
            return _list_names(sections[key], source)
        return _order_mapping(value, source)
    is_unordered = isinstance(value, Set) and not isinstance(value, KeysView)
    if is_unordered or isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise ExportError(
            f"{source} is a {type(value).__name__}, which defines no class order; expected a list or a mapping.",
            remedy="Pass a list of names in the order of the model's outputs, or a mapping from index to name.",
        )
    items = list(value)
    records = [dict(item) for item in items if isinstance(item, _Entries | Mapping)]
    if items and len(records) == len(items) and all({"id", "name"} <= record.keys() for record in records):
        return _order_mapping([(str(record["id"]), record["name"]) for record in records], source)
    return [_format_name(item, source) for item in items if not isinstance(item, str) or item.strip()]


def _order_mapping(entries: Sequence[tuple[Any, Any]], source: str) -> list[str]:
    """Order a mapping whose indices are either its keys or its values."""
    orientations = (entries, [(value, key) for key, value in entries])
    candidates = [pairs for pairs in orientations if all(re.fullmatch(r"-?[0-9]+", str(index)) for index, _ in pairs)]
    if not candidates:
        raise ExportError(
            f"{source} is a mapping with the entry {str(entries[0])[:80]}; expected all keys or all values to be "
            "class indices, or a `names` list.",
            remedy=FORMAT_REMEDY,
        )
    # If both sides are numbers, integers take precedence over strings, as in ImageFolder's {"0": 0, "1": 1, "10": 2}.
    candidates = [pairs for pairs in candidates if not any(isinstance(index, str) for index, _ in pairs)] or candidates
    indexed = [[(int(index), _format_name(name, source)) for index, name in pairs] for pairs in candidates]
    complete = [sorted(pairs) for pairs in indexed if {index for index, _ in pairs} == set(range(len(pairs)))]
    if complete and complete[0] != complete[-1]:
        raise ExportError(
            f"{source} maps numbers to numbers, so either its keys or its values could be the class indices.",
            remedy="Pass a list of names in the order of the model's outputs.",
        )
    return order_by_index((complete or indexed)[0], source)


def _format_name(item: object, source: str) -> str:
    # Keras' imagenet_class_index.json maps each index to [WordNet id, name].
    if isinstance(item, list | tuple) and _SYNSET_LINE_PATTERN.fullmatch(line := " ".join(map(str, item))):
        item = line
    name = " ".join(str(item).split())
    if not name or item is None or isinstance(item, list | tuple | Mapping | Set | bytes):
        raise ExportError(
            f"{source} contains {repr(item)[:80]}; expected a class name that is not empty.", remedy=FORMAT_REMEDY
        )
    return name

"""Copies the inert records of a `.pt2` archive into a new archive, which `torch.export.load` can read safely.

`torch.export.load` has no safe mode: it unpickles without restrictions, and loads AOTInductor's shared libraries.
It reads only the copy, so a record that is skipped here, or that two ZIP parsers read differently, is never loaded.
"""

import io
import json
import re
import zipfile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtship.export.sources.exported_program.graph_json import UntrustedContentError, sanitize_json

_ROOT_DIRECTORY = "archive/"
# PyTorch 2.7 and earlier wrote these records, with no root directory.
_LEGACY_PROGRAM_RECORD = "serialized_exported_program.json"
_LEGACY_PICKLE_PATTERN = re.compile(r"serialized_(state_dict|constants|example_inputs)\.pt")

_PROGRAM_RECORD = "models/model.json"
_HEADER_RECORDS = ("archive_format", "archive_version", "byteorder", ".data/version")
_PICKLE_PATTERN = re.compile(r"data/(weights|constants|sample_inputs)/model\.pt")
_PAYLOAD_CONFIG_PATTERN = re.compile(r"data/(weights|constants)/model_\1_config\.json")
_TENSOR_FILENAME_PATTERN = re.compile(r"(weight|tensor)_[0-9]+")


def sanitize_archive(path: Path) -> io.BytesIO:
    """Return an archive with only the graph and the tensors of `path`.

    Raises:
        UntrustedContentError: The program depends on content that could execute code.
        Exception: The archive is corrupt, or has no exported program.
    """
    with zipfile.ZipFile(path) as source:
        is_legacy = _LEGACY_PROGRAM_RECORD in source.namelist()
        records = _read_legacy_records(source) if is_legacy else _read_records(source)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as copy:
        while records:
            copy.writestr(*records.popitem())
    buffer.seek(0)
    return buffer


def _read_legacy_records(source: zipfile.ZipFile) -> dict[str, bytes]:
    return {
        "version": source.read("version"),
        _LEGACY_PROGRAM_RECORD: sanitize_json(source.read(_LEGACY_PROGRAM_RECORD)),
        **{
            name: _sanitize_pickle(source.read(name), name)
            for name in filter(_LEGACY_PICKLE_PATTERN.fullmatch, source.namelist())
        },
    }


def _read_records(source: zipfile.ZipFile) -> dict[str, bytes]:
    entries = {entry.filename.partition("/")[2]: entry for entry in source.infolist()}
    if _PROGRAM_RECORD not in entries:
        raise ValueError(f"it has no {_PROGRAM_RECORD}. An AOTInductor package has only compiled code, and no graph")
    records = {name: source.read(entries[name]) for name in _HEADER_RECORDS if name in entries}
    records[_PROGRAM_RECORD] = sanitize_json(source.read(entries[_PROGRAM_RECORD]))
    pickle_names = set(filter(_PICKLE_PATTERN.fullmatch, entries))
    for config_name in filter(_PAYLOAD_CONFIG_PATTERN.fullmatch, entries):
        records[config_name] = sanitize_json(source.read(entries[config_name]))
        for payload in json.loads(records[config_name])["config"].values():
            name = f"{config_name.rpartition('/')[0]}/{payload['path_name']}"
            if not _TENSOR_FILENAME_PATTERN.fullmatch(payload["path_name"]):
                raise UntrustedContentError(f"the pickled object {name}")
            records[name] = source.read(entries[name])
            if payload["use_pickle"]:
                pickle_names.add(name)
    records |= {name: _sanitize_pickle(source.read(entries[name]), name) for name in pickle_names}
    return {_ROOT_DIRECTORY + name: content for name, content in records.items()}


def _sanitize_pickle(content: bytes, record_name: str) -> bytes:
    """Load `content` with the restricted unpickler, and pickle its tensors again."""
    if not content:
        return content
    try:
        value = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception as error:  # PyTorch falls back to unrestricted unpickling after any exception
        global_names = re.findall(r"GLOBAL ([\w.]+)", str(error))
        reference = f" that references {global_names[0]}" if global_names else ""
        raise UntrustedContentError(f"a pickle in {record_name}{reference}") from None
    # PyTorch formats the keys and the string values of the sample inputs into the source of the input guards.
    for key_path, leaf in pytree.tree_leaves_with_path(value):
        if type(leaf) not in (Tensor, nn.Parameter):
            raise UntrustedContentError(f"a pickled {type(leaf).__name__} in {record_name}")
        sanitize_json(json.dumps([getattr(entry, "key", 0) for entry in key_path]).encode())
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()

"""Loading a model executes no code without `trust_code`. Each payload only creates a marker file in `tmp_path`."""

import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from trtship.errors import ExportError
from trtship.export.sources.exported_program.archive import sanitize_archive
from trtship.export.sources.registry import load_model

PROGRAM, SAMPLE_INPUTS = "models/model.json", "data/sample_inputs/model.pt"
WEIGHTS_CONFIG, CONSTANTS_CONFIG = (
    "data/weights/model_weights_config.json",
    "data/constants/model_constants_config.json",
)
BATCH = torch.linspace(-1, 1, 2 * 3 * 8 * 8).reshape(2, 3, 8, 8)


class Network(nn.Module):
    """Has a constant, a subgraph, a string argument, shape arithmetic and a dict output."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.scale = nn.Sequential(nn.Conv2d(3, 4, 8)), torch.full((1,), 2.0)

    def forward(self, x):
        with torch.no_grad():
            features = self.layers(x) * self.scale
        features = nn.functional.gelu(features, approximate="tanh").reshape(x.shape[0] * 2, 2)
        return {"class logits": features.reshape(x.shape[0], 4)}


class MarkerPayload:
    def __init__(self, marker_path):
        self.marker_path = marker_path

    def __reduce__(self):
        return Path.touch, (self.marker_path,)


def serialize(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.fixture(scope="module")
def original_records():
    program = torch.export.export(Network().eval(), (BATCH,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def records(original_records):
    return dict(original_records)


@pytest.fixture
def marker_path(tmp_path):
    return tmp_path / "marker"


def write_archive(directory, records, root="model/"):
    with zipfile.ZipFile(directory / "model.pt2", "w") as archive:
        for name, content in records.items():
            archive.writestr(root + name, content)
    return directory / "model.pt2"


def convert_to_legacy_records(records, constants):
    schema_version = json.loads(records[PROGRAM])["schema_version"]
    return {
        "version": "{major}.{minor}".format(**schema_version),
        "serialized_exported_program.json": records[PROGRAM],
        "serialized_state_dict.pt": serialize(dict(Network().named_parameters())),
        "serialized_constants.pt": serialize(constants),
        "serialized_example_inputs.pt": records[SAMPLE_INPUTS],
    }


def assert_computes_network(path):
    outputs = torch.export.load(sanitize_archive(path)).module()(BATCH)
    torch.testing.assert_close(outputs, Network()(BATCH))


def assert_rejected(path, marker_path, message):
    with pytest.raises(ExportError, match=rf"{message}.*could execute code.*--trust-code"):
        load_model(path)
    assert not marker_path.exists()


def test_guards_native_code_and_other_programs_are_not_loaded(records, tmp_path, marker_path):
    program = json.loads(records[PROGRAM]) | {"guards_code": [f"open({str(marker_path)!r}, 'w').close() is None"]}
    records |= {
        PROGRAM: json.dumps(program),
        "data/aotinductor/model/model.so": b"not a shared library",
        "models/other.json": records[PROGRAM],
        "data/sample_inputs/other.pt": serialize(MarkerPayload(marker_path)),
    }
    assert_computes_network(write_archive(tmp_path, records))
    assert not marker_path.exists()
    del records[PROGRAM]
    with pytest.raises(ExportError, match="An AOTInductor package has only compiled code"):
        load_model(write_archive(tmp_path, records))


def test_legacy_archive_is_loaded_unless_it_has_a_payload(records, tmp_path, marker_path):
    assert_computes_network(write_archive(tmp_path, convert_to_legacy_records(records, {"scale": Network().scale}), ""))
    path = write_archive(tmp_path, convert_to_legacy_records(records, {"scale": MarkerPayload(marker_path)}), "")
    assert_rejected(path, marker_path, "a pickle in serialized_constants.pt")


@pytest.mark.parametrize("name", [SAMPLE_INPUTS, "data/weights/model.pt", "data/constants/model.pt"])
def test_pickled_record_is_rejected(records, tmp_path, marker_path, name):
    records[name] = serialize({"payload": MarkerPayload(marker_path)})
    assert_rejected(write_archive(tmp_path, records), marker_path, f"a pickle in {name}")


@pytest.mark.parametrize(
    ("config_name", "filename"),
    [
        (WEIGHTS_CONFIG, "weight_9"),
        *((CONSTANTS_CONFIG, f"{kind}_9") for kind in ("tensor", "custom_obj", "opaque_obj")),
    ],
)
def test_pickled_weight_or_constant_is_rejected(records, tmp_path, marker_path, config_name, filename):
    config, payload = json.loads(records[config_name]), MarkerPayload(marker_path)
    config["config"]["payload"] = {"path_name": filename, "is_param": False, "use_pickle": True, "tensor_meta": None}
    records[config_name] = json.dumps(config)
    records[f"{config_name.rpartition('/')[0]}/{filename}"] = (pickle.dumps if "obj" in filename else serialize)(
        payload
    )
    assert_rejected(write_archive(tmp_path, records), marker_path, filename)


@pytest.mark.parametrize(
    ("original", "replacement", "field"),
    [
        ("Symbol(", "CODE and Symbol(", "expr_str"),
        ("Integer(2)", "Add('CODE')", "expr_str"),
        ('"forward_arg_names": ["x"]', '"forward_arg_names": ["x=CODE"]', "forward_arg_names"),
        ('"name": "x"', '"name": "x=CODE"', "name"),
        ("layers.0.bias", r"layers.0\"+str(CODE)+\".bias", "parameter_name"),
        ("torch.ops.aten.gelu.default", "torch.save", "target"),
        ("torch.ops.aten.gelu.default", "torch.ops.aten.from_file.default", "target"),
        ("builtins.dict", "collections.defaultdict", "in_spec"),
        (r"\\\"class logits\\\"", r"{\\\"__enum__\\\": true}", "out_spec"),
    ],
)
def test_code_in_graph_json_is_rejected(records, tmp_path, marker_path, original, replacement, field):
    text = json.dumps(json.loads(records[PROGRAM]))
    assert original in text
    records[PROGRAM] = text.replace(original, replacement.replace("CODE", f"open({str(marker_path)!r}, 'w')"))
    assert_rejected(write_archive(tmp_path, records), marker_path, f"the {field} ")


def test_trust_code_loads_a_program_with_a_payload(records, tmp_path, marker_path):
    (example := BATCH.clone()).payload = MarkerPayload(marker_path)
    records[SAMPLE_INPUTS] = serialize(((example,), {}))
    path = write_archive(tmp_path, records)
    assert_rejected(path, marker_path, "a pickle")
    logits = load_model(path, trust_code=True).module(BATCH)
    assert marker_path.exists()
    torch.testing.assert_close(torch.utils._pytree.tree_leaves(logits), [Network()(BATCH)["class logits"]])


def test_pickled_module_with_custom_classes_requires_trust_code(tmp_path, marker_path):
    torch.save({"model": Network(), "payload": MarkerPayload(marker_path)}, tmp_path / "model.pt")
    assert_rejected(tmp_path / "model.pt", marker_path, "references")
    torch.testing.assert_close(load_model(tmp_path / "model.pt", trust_code=True).module(BATCH), Network()(BATCH))


@pytest.mark.parametrize("location", ["weights.bin", "../outside.bin", "{}/outside.bin", "link.bin", "up/outside.bin"])
def test_onnx_external_data_is_read_only_from_the_model_directory(tmp_path, location):
    (directory := tmp_path / "model").mkdir()
    for path in (directory / "weights.bin", tmp_path / "outside.bin"):
        path.write_bytes(np.float32(3).tobytes())
    (directory / "link.bin").symlink_to(tmp_path / "outside.bin")
    (directory / "up").symlink_to(tmp_path)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float[N,3,8,8] x) => (float[N,3,8,8] y) {y = Mul(x, w)}'
    )
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[1], data_location="EXTERNAL")
    weight.external_data.add(key="location", value=location.format(tmp_path))
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    if location == "weights.bin":
        outputs = load_model(directory / "model.onnx").module(BATCH)
        torch.testing.assert_close(torch.utils._pytree.tree_leaves(outputs), [3 * BATCH])
    else:
        with pytest.raises(ExportError, match="cannot be read as ONNX"):
            load_model(directory / "model.onnx")


def test_onnx_external_data_in_a_function_is_not_read_from_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / "model").mkdir()
    (tmp_path / "outside.bin").write_bytes(np.float32(3).tobytes())
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "local": 1]>
        g (float[N,3,8,8] x) => (float[N,3,8,8] y) {y = local.Scale(x)}
        <domain: "local", opset_import: ["": 20]>
        Scale (a) => (b) {
            condition = Constant<value = bool {1}>()
            b = If(condition) <
                then_branch = scaled () => (float[N,3,8,8] p) {p = Mul(a, w)},
                else_branch = unchanged () => (float[N,3,8,8] q) {q = Identity(a)}
            >
        }""")
    initializers = model.functions[0].node[1].attribute[0].g.initializer
    weight = initializers.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[1], data_location="EXTERNAL")
    weight.external_data.add(key="location", value="outside.bin")
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ExportError, match="cannot be read as ONNX"):
        load_model(directory / "model.onnx")

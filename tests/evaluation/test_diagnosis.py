"""Each test injects an error at a known layer of one conversion stage."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import trtship
from tests import networks
from trtship.bundle import QuantizationTarget, update_bundle
from trtship.evaluation import diagnosis
from trtship.graphs.editing import get_constant, get_layer_name, parse_model, serialize_model, set_constant
from trtship.runtime.backends import openvino


def list_mismatches(stages):
    return [(stage.stage, stage.subject, stage.layers[0].layer) for stage in stages if stage.differs]


def find_node_name(bundle, layer_name):
    graph = parse_model((bundle / "model.onnx").read_bytes()).graph
    return next(node.name for node in graph if get_layer_name(node) == layer_name)


def perturb_bias(onnx_bytes, node_name):
    model = parse_model(onnx_bytes)
    node = next(node for node in model.graph if node.name == node_name)
    bias = get_constant(node.inputs[2])
    set_constant(node, 2, bias + np.resize(np.array([4, -4], bias.dtype), len(bias)))
    return serialize_model(model)


def test_diagnose_reports_no_mismatch_for_unmodified_bundle(cli, detector_bundle, images):
    exit_code, stdout, _ = cli("diagnose", detector_bundle, images, "--json")
    stages = json.loads(stdout)["stages"]
    assert exit_code == 0 and {stage["stage"] for stage in stages} == {"ONNX", "FP16", "INT8", "engine"}
    assert all(0 <= stage["error"] < stage["limit"] for stage in stages)


def test_diagnose_locates_modified_pytorch_layer(bundle):
    module = networks.create_classifier()
    module.branch[2].bias.data += 1
    assert list_mismatches(trtship.diagnose(bundle, model=module)) == [("ONNX", "model.onnx", "branch.2")]


@pytest.mark.parametrize(("stage", "filename"), [("FP16", "model.fp16.onnx"), ("INT8", "model.int8.openvino.onnx")])
def test_diagnose_locates_modified_graph_layer(cli, bundle, stage, filename):
    with update_bundle(bundle) as writer:
        modified_graph = perturb_bias(writer.read(filename), find_node_name(bundle, "last.0"))
        writer.add_file(filename, modified_graph, made_from="model.onnx")
    assert list_mismatches(trtship.diagnose(bundle)) == [(stage, filename, "last.0")]
    exit_code, stdout, _ = cli("diagnose", bundle)
    assert exit_code == 1 and f"{stage} stage: {filename} differs from model.onnx." in stdout
    assert "First mismatched layers: last.0 (Conv" in stdout


def test_diagnose_locates_layer_that_backend_computes_incorrectly(bundle, monkeypatch):
    node_name, create_pipeline = find_node_name(bundle, "last.0"), openvino.create_openvino_pipeline

    def create_perturbed_pipeline(onnx_bytes, spec, **options):
        return create_pipeline(perturb_bias(onnx_bytes, node_name), spec, **options)

    def run_perturbed_graph(onnx_bytes, batch):
        return openvino.run_graph_once(perturb_bias(onnx_bytes, node_name), batch)

    monkeypatch.setattr(openvino, "create_openvino_pipeline", create_perturbed_pipeline)
    monkeypatch.setitem(diagnosis._GRAPH_EXECUTORS, QuantizationTarget.OPENVINO, run_perturbed_graph)
    expected = [("engine", f"openvino {precision} on cpu", "last.0") for precision in ("fp32", "int8")]
    assert list_mismatches(trtship.diagnose(bundle)) == expected


class CatastrophicCancellationNet(nn.Module):
    """Adds 2000 to an activation and subtracts it again. FP16 has a resolution of 1 at that magnitude."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.offset_conv, self.head = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 3, 14)
        self.offset_conv.bias.data += 2000

    def forward(self, x):
        return self.head(self.offset_conv(self.stem(x).relu()).relu() - 2000).flatten(1)


def test_cancelling_layers_stay_in_fp32(tmp_path):
    bundle = trtship.convert(CatastrophicCancellationNet(), tmp_path / "b", size=16, normalization="imagenet")
    assert "fp16" in bundle.manifest.precisions and any("sub" in name for name in bundle.manifest.fp32_nodes)

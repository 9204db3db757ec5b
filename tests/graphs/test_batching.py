import numpy as np
import onnx
import pytest

import trtship
from tests.onnx_text import create_text_model, run_each_image
from trtship.bundle import InputSpec, ModelSpec, RawHead
from trtship.errors import ExportError, ParityError
from trtship.export.sources.onnx_module import OnnxModule
from trtship.export.tasks.outputs import compute_raw_outputs
from trtship.graphs.editing import parse_model, serialize_model
from trtship.graphs.runner import GraphRunner
from trtship.graphs.simulation import create_simulation_runner

IMAGES = np.random.default_rng(0).normal(size=(7, 3, 8, 8)).astype(np.float32)
STEM = "c = Conv<strides=[2,2]>(x, W)"  # (B, 4, 4, 4)
WEIGHTS = {"W": (4, 3, 2, 2), "M": (4, 4), "T": (1, 1, 4, 4), "V": (4,)}
SHUFFLE = """r = Reshape(c, $[2*B,2,16]) t = Transpose<perm=[1,0,2]>(r) s = Reshape(t, $[2,B,2,4,4])
    a = Gather(s, $0) b = Gather(s, $1) y = Sub(a, b)"""
BODIES = {
    "channel_shuffle": SHUFFLE,
    "batch_in_second_axis": "t = Transpose<perm=[1,0,2,3]>(c) r = Reshape(t, $[4,B,16]) y = Transpose<perm=[1,0,2]>(r)",
    "batch_in_last_axis": "t = Transpose(c) r = Reshape(t, $[16,4*B]) s = Softmax<axis=0>(r) u = Reshape(s, $[64,B]) "
    "y = Transpose(u)",
    "expanded_token": "e = Expand(T, $[B,1,4,4]) y = Concat<axis=1>(e, c)",
    "expanded_activation": "e = Expand(c, $[2,B,4,4,4]) s = ReduceSum<keepdims=0>(e, $[0]) y = Expand(s, $[B,4,4,4])",
    "tile_and_split": "t = Tile(c, $[2,1,1,1]) a, b = Split(t, $[B,B]) y = Mul(a, b)",
    "concat_and_slice": "r = Relu(c) t = Concat<axis=0>(c, r) a = Slice(t, $[B], $[2*B]) y = Sub(a, c)",
    "constant_in_batch": "t = Concat<axis=0>(T, T) e = Tile(t, $[1,4,1,1]) k = Concat<axis=0>(e, c) "
    "y = Slice(k, $[2], $[99], $[0])",
    "slice_of_batch": "y = Slice(c, $[0,1], $[B,3])",
    "resize_sizes": 'y = Resize(c, "", "", $[B,4,6,6])',
    "range": "s = Squeeze($[B]) i = Range($0, s, $1) y = Gather(c, i)",
    "computed_shape": "h = Shape<start=1>(c) s = Concat<axis=0>($[1,B], h) y = Reshape(c, s)",
    "gather_constant": "y = Gather(c, $[*range B])",
    "flat_gather": """f = Reshape(c, $[B,64]) v, i = TopK(f, $[5]) n = Gather($[0,64,128], $[*range B])
        o = Unsqueeze(n, $[1]) j = Add(i, o) g = Reshape(f, $[-1,1]) y = Gather(g, j)""",
    "scatter": "n = Unsqueeze($[*range B], $[1]) g = GatherND(c, n) r = Relu(g) y = ScatterND(c, n, r)",
    "pad_and_sum": "p = Pad(c, $[1,0,0,0,0,0,0,0]) a = Slice(p, $[1], $[99]) u = Unsqueeze(a, $[0]) "
    "s = CumSum(u, $0) y = Squeeze(s, $[0])",
    "matmul": "u = Unsqueeze(c, $[0]) m = MatMul(M, u) n = MatMul(m, c) v = MatMul(n, V) y = Reshape(v, $[B,16])",
    "einsum": 'e = Einsum<equation="abcd,de->bace">(c, M) r = Reshape(e, $[4,B,16]) y = Transpose<perm=[1,0,2]>(r)',
    "operator_without_rule": "t = Transpose<perm=[1,0,2,3]>(c) r = Reshape(t, $[4,B,4,4]) d = Det(r) y = Transpose(d)",
    "data_dependent_shape": """f = Reshape(c, $[64*B]) z = Sub(f, f) p = Greater(f, z) n = NonZero(p) g = Gather(f, n)
        i = Squeeze(n, $[0]) v = Squeeze(g, $[0]) s = ScatterElements(z, i, v) y = Reshape(s, $[B,64])""",
    "subgraph": """m = ReduceMax<keepdims=0>(c) n = Neg(m) k = Greater(m, n) r = Reshape(c, $[64*B])
        y = If(k)<then_branch = a () => (float[] p) {p = Reshape(r, $[B,64])},
        else_branch = b () => (float[] q) {q = Reshape(c, $[B,64])}>""",
}


def create_static_model(body, batch_size):
    indices = str(list(range(1 if isinstance(batch_size, str) else batch_size)))
    return create_text_model(f"{STEM} {body}".replace("[*range B]", indices), batch_size, **WEIGHTS)


def create_dynamic_graph(model, tmp_path):
    module, input_spec = OnnxModule(tmp_path, parse_model(model.SerializeToString())), InputSpec.for_yolo(8)
    shapes = tuple(output.shape[1:] for output in compute_raw_outputs(module, input_spec))
    return module.to_dynamic_batch_graph(ModelSpec((), input_spec, RawHead(shapes)))


def assert_outputs_match(content, expected):
    runner = GraphRunner(content)
    for batch_size in (1, 2, 4, 7):
        actual = runner(IMAGES[:batch_size])[0]
        np.testing.assert_allclose(actual.reshape(batch_size, -1), expected[:batch_size], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("name", BODIES)
def test_static_batch_size_is_repaired(name, batch_size, tmp_path):
    model = create_static_model(BODIES[name], batch_size)
    graph = create_dynamic_graph(model, tmp_path)
    assert_outputs_match(serialize_model(graph), run_each_image(model, IMAGES, batch_size))
    has_loop = any(node.op_type == "Loop" for node in graph.graph)
    assert has_loop == (name in ("operator_without_rule", "data_dependent_shape", "subgraph"))


@pytest.mark.parametrize("batch_size", [1, 4])
def test_static_batch_size_is_repaired_despite_dynamic_input_axis(batch_size, tmp_path):
    model = create_static_model(f"y = Reshape(c, $[{batch_size},64])", "N")
    expected = run_each_image(model, IMAGES, batch_size)
    assert_outputs_match(serialize_model(create_dynamic_graph(model, tmp_path)), expected)


def test_vectorized_qdq_graph_keeps_its_scales(tmp_path):
    body = f"""z = Constant<value = int8 {{0}}>() xq = QuantizeLinear(x, S, z) xd = DequantizeLinear(xq, S, z)
        wq = QuantizeLinear(W, S, z) wd = DequantizeLinear(wq, S, z) c = Conv<strides=[2,2]>(xd, wd) {SHUFFLE}"""
    model = create_text_model(body, W=WEIGHTS["W"], S=0.05)
    onnx.save(model, tmp_path / "m.onnx")
    bundle = trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit")
    actual = create_simulation_runner(bundle.read("model.int8.onnx"))(IMAGES)[0]
    np.testing.assert_allclose(actual.reshape(len(IMAGES), -1), run_each_image(model, IMAGES), atol=0.06)


def test_convert_rejects_output_whose_size_depends_on_the_image(tmp_path):
    body = "f = Reshape(x, $[-1]) m = ReduceMean(f) p = Greater(f, m) y = Compress(f, p)"
    onnx.save(create_static_model(body, 1), tmp_path / "m.onnx")
    with pytest.raises(ExportError, match="expected one non-empty shape"):
        trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit")


def test_repair_of_leading_reshape_dimension_adds_no_nodes(tmp_path):
    graph = create_dynamic_graph(create_static_model("y = Reshape(c, $[B,64])", 3), tmp_path)
    assert [node.op_type for node in graph.graph] == ["Conv", "Reshape"]


def test_padded_graph_converts_and_calibrates(tmp_path, images):
    model = create_static_model(SHUFFLE, 3)
    onnx.save(model, tmp_path / "m.onnx")
    bundle = trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit", calibration=images)
    assert bundle.manifest.precisions == ["fp32", "fp16", "int8"]
    assert_outputs_match(bundle.read("model.onnx"), run_each_image(model, IMAGES, 3))


def test_convert_rejects_static_batch_whose_images_interact(tmp_path):
    onnx.save(create_static_model("m = ReduceMean(c, $[0]) y = Add(c, m)", 2), tmp_path / "m.onnx")
    with pytest.raises(ParityError, match="at batch size 3"):
        trtship.convert(tmp_path / "m.onnx", tmp_path / "b", normalization="unit")

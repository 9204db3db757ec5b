"""Q/DQ graphs whose scales cannot be imported."""

import numpy as np
import pytest

from tests.networks import GraphBuilder
from trtship.errors import ExportError
from trtship.export.prequantized import is_quantized
from trtship.graphs.editing import parse_model


def create_qdq_model(builder, scale, zero_point):
    quantized = builder.add("QuantizeLinear", "images", scale, zero_point)
    return parse_model(builder.serialize(builder.add("DequantizeLinear", quantized, scale, zero_point)))


def test_is_quantized_accepts_per_tensor_int8_activation():
    assert is_quantized(create_qdq_model(GraphBuilder(), 0.1, np.int8(0)))


@pytest.mark.parametrize(
    ("scale", "zero_point", "message"),
    [
        (0.1, np.int16(0), "dtype INT16; expected INT8"),
        (np.ones(3), np.zeros(3, np.int8), "3 scales for an activation; expected one"),
        (np.ones((3, 8)), np.zeros((3, 8), np.int8), "scale is 2-D float32; expected a scalar"),
    ],
)
def test_is_quantized_rejects_unsupported_parameters(scale, zero_point, message):
    with pytest.raises(ExportError, match=f"DequantizeLinear node n1: .*{message}"):
        is_quantized(create_qdq_model(GraphBuilder(), scale, zero_point))


def test_is_quantized_rejects_dynamic_scale():
    builder = GraphBuilder()
    model = create_qdq_model(builder, builder.add("ReduceMax", "images", keepdims=0), np.int8(0))
    with pytest.raises(ExportError, match="computed at run time"):
        is_quantized(model)

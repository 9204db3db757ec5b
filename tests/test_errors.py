"""Pickling of errors, and the messages of `parse_choice`."""

import pickle

import pytest

from trtship.bundle import Precision
from trtship.bundle.manifest import QuantizationTarget
from trtship.errors import BundleError, DivergedError, ImageError, NonFiniteError, OptionError, parse_choice


@pytest.mark.parametrize(
    "error",
    [
        BundleError("Reason.", remedy="Remedy."),
        OptionError("Reason."),
        ImageError("truncated", "Message."),
        DivergedError(0.01),
        NonFiniteError(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_error_round_trips_through_pickle(error):
    actual = pickle.loads(pickle.dumps(error))
    assert (type(actual), str(actual), actual.args, vars(actual)) == (type(error), str(error), error.args, vars(error))


def test_parse_choice_ignores_case():
    assert parse_choice(Precision, "INT8") is Precision.INT8


@pytest.mark.parametrize(
    ("enum_type", "expected"),
    [
        (Precision, "Unknown precision 'x'. Use one of: fp32, fp16, int8."),
        (QuantizationTarget, "Unknown quantization target 'x'. Use one of: tensorrt, onnxruntime, openvino."),
    ],
)
def test_parse_choice_error_names_the_option_and_its_values(enum_type, expected):
    with pytest.raises(OptionError) as error_info:
        parse_choice(enum_type, "x")
    assert str(error_info.value) == expected

"""Parsing `PredictOptions` overrides from request parameters."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, cast

from trtship.errors import OptionError
from trtship.runtime.model import OptionOverrides
from trtship.runtime.results import PredictOptions

OPTION_TYPES: dict[str, Any] = {field.name: field.type for field in fields(PredictOptions)}

_TYPE_DESCRIPTIONS = {float: "a number", int: "an integer", bool: "true or false"}
_BOOLEAN_VALUES = {"true": True, "1": True, "false": False, "0": False}
# Prefixes of the parameters that Open Inference Protocol clients add automatically.
_RESERVED_PREFIXES = ("binary_data_output", "content_type", "headers", "priority", "timeout", "sequence_", "triton_")


def parse_options(parameters: Iterable[tuple[str, object]]) -> OptionOverrides:
    """Parse (name, value) pairs, whose values are strings or JSON scalars.

    Raises OptionError for an invalid value, and for an unknown name, so that a typo never selects the default silently.
    """
    options: dict[str, Any] = {}
    for key, value in parameters:
        name, text = key.replace("-", "_"), str(value).strip().lower()
        if name not in OPTION_TYPES:
            raise OptionError(f"Unknown option {key[:40]!r}.", remedy=f"Use one of: {', '.join(OPTION_TYPES)}.")
        option_type = OPTION_TYPES[name]
        try:
            parsed = _BOOLEAN_VALUES[text] if option_type is bool else option_type(text)
        except (KeyError, ValueError):
            raise OptionError(f"{name} must be {_TYPE_DESCRIPTIONS[option_type]}, got {text[:40]!r}.") from None
        if options.setdefault(name, parsed) != parsed and parsed == parsed:  # `PredictOptions` rejects NaN below
            raise OptionError(f"{name} has conflicting values {options[name]} and {parsed}.", remedy="Pass it once.")
    PredictOptions(**options)
    return cast(OptionOverrides, options)


def parse_inference_parameters(parameters: dict[str, Any]) -> OptionOverrides:
    """`parse_options` for the `parameters` of an Open Inference Protocol request. Reserved names are ignored."""
    return parse_options((name, value) for name, value in parameters.items() if not name.startswith(_RESERVED_PREFIXES))

"""Validates the JSON of a serialized ExportedProgram, whose strings PyTorch treats as trusted code.

PyTorch passes `guards_code` to `exec` and `expr_str` to `sympy.sympify`, which calls `eval`. It imports the modules
that a tree spec names, calls any `target` that it can reach from `torch`, and formats node, argument and parameter
names into the source of `forward` without escaping. Each string must therefore match an allowlist. A field that a
later PyTorch adds gets the rule for parameter names, which admits no call, subscript, quote or line break.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._sympy import functions as symbolic_functions

_IDENTIFIER_PATTERN = re.compile(r"\w*")
_QUALIFIED_NAME_PATTERN = re.compile(r"(?!(.*\.)?__\w+__)[\w ./:+-]*")

_OPERATOR_PATTERN = re.compile(r"torch\.ops\.(aten|prims|quantized_decomposed|torchvision)\.(\w+)\.(\w+)")
_FILE_OPERATORS = ("from_file", "save")
_FUNCTION_PATTERN = re.compile(
    r"torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond|while_loop|scan|map_impl)"
    r"|_operator\.(add|sub|mul|truediv|floordiv|mod|pow|neg|pos|abs|eq|ne|lt|le|gt|ge|and_|or_|xor|[lr]shift|getitem)"
    r"|math\.(trunc|floor|ceil|sqrt)"
    r"|torch\._?sym_(not|int|float|ite|max|min|sum|sqrt)"
)

# The constructors that take a string. Any other SymPy function would evaluate a string argument.
_QUOTED_ATOM_PATTERN = re.compile(r"\bSymbol\('[a-z]+\d+'|\bFloat\('-?[\d.]+(?:e[-+]?\d+)?'")
_EXPRESSION_TOKEN_PATTERN = re.compile(r"([A-Za-z_]\w*)|\d+(?:\.\d+)?|[-+*/%(),=<>&|~ ]", re.ASCII)
_EXPRESSION_NAME_PATTERN = re.compile(
    r"(?:[su]|z[fu]+)\d+|Integer|Rational|Add|Mul|Pow|Mod|Max|Min|Abs|floor|ceiling|And|Or|Not|Piecewise|ExprCondPair"
    r"|Eq|Ne|Equality|Unequality|(?:Strict)?(?:Less|Greater)Than|[Tt]rue|[Ff]alse|(?:int_)?oo|OpaqueUnaryFn_[a-z]+"
    r"|(?:non)?(?:positive|negative|zero)|integer|real|finite|precision|" + "|".join(symbolic_functions.__all__)
)

_CONTAINER_TYPES = (None, "builtins.tuple", "builtins.list", "builtins.dict", "collections.OrderedDict")
_CONTAINER_KEY_PATTERN = re.compile(r"[^'\"\\\r\n]*")


class UntrustedContentError(Exception):
    """Loading the content could execute code. The message describes the content."""


def sanitize_json(content: bytes) -> bytes:
    """Return `content` without input guards and debug metadata. Raises UntrustedContentError for any other code."""
    return json.dumps(_sanitize_value(json.loads(content), "")).encode()


def _sanitize_value(value: Any, field: str) -> Any:
    if field == "guards_code":  # assertions on the input's shape, which the ONNX graph does not need
        return []
    if isinstance(value, dict):
        if field == "metadata":  # `nn_module_stack` names the ONNX nodes. Neither entry is evaluated.
            return {key: str(value[key]) for key in ("nn_module_stack", "torch_fn") if key in value}
        key_field = "expr_str" if field == "range_constraints" else "key"
        return {_sanitize_value(key, key_field): _sanitize_value(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_sanitize_value(item, field) for item in value]
    if isinstance(value, str) and not _VALIDATORS.get(field, _QUALIFIED_NAME_PATTERN.fullmatch)(value):
        raise UntrustedContentError(f"the {field} {value[:120]!r}")
    return value


def _is_tensor_operator(target: str) -> bool:
    if not (match := _OPERATOR_PATTERN.fullmatch(target)):
        return _FUNCTION_PATTERN.fullmatch(target) is not None
    namespace, name, overload = match.groups()
    operator = getattr(getattr(getattr(torch.ops, namespace), name, None), overload, None)
    return isinstance(operator, OpOverload) and name not in _FILE_OPERATORS


def _is_shape_expression(expression: str) -> bool:
    unquoted_expression = _QUOTED_ATOM_PATTERN.sub("(0", expression)
    names = filter(None, _EXPRESSION_TOKEN_PATTERN.findall(unquoted_expression))
    has_other_characters = bool(_EXPRESSION_TOKEN_PATTERN.sub("", unquoted_expression))
    return not has_other_characters and all(map(_EXPRESSION_NAME_PATTERN.fullmatch, names))


def _is_builtin_container(node: dict[str, Any]) -> bool:
    if node["type"] not in _CONTAINER_TYPES:
        return False
    keys = json.loads(node["context"] or "null") or []
    return (
        isinstance(keys, list)
        and all(isinstance(key, str | int) and _CONTAINER_KEY_PATTERN.fullmatch(str(key)) for key in keys)
        and all(map(_is_builtin_container, node["children_spec"]))
    )


_VALIDATORS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("name", "as_name", "forward_arg_names"), _IDENTIFIER_PATTERN.fullmatch),
    **dict.fromkeys(("target", "as_operator"), _is_tensor_operator),
    **dict.fromkeys(("in_spec", "out_spec"), lambda spec: _is_builtin_container(json.loads(spec)[1])),
    **dict.fromkeys(("as_string", "as_strings"), lambda _: True),  # operator arguments, which PyTorch writes with repr
    "expr_str": _is_shape_expression,
}

"""Repository-wide limits on package size and on duplicate type names."""

import ast
import re
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE_PATHS = sorted(
    path.relative_to(ROOT) for name in ("trtship", "benchmarks", "tests") for path in (ROOT / name).rglob("*.py")
)
MAX_MODULE_COUNT = 16
TENSORRT_STUB_PATH = Path("tests/doubles/site/tensorrt.py")  # its class names must match the library's
TYPE_FACTORIES = {"NewType", "NamedTuple", "TypedDict", "namedtuple"}


def is_type_expression(node):
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] in TYPE_FACTORIES
    return isinstance(node, ast.Subscript | ast.BinOp | ast.Name | ast.Attribute)


def list_type_names(parent):
    """Yield the classes and type aliases under the AST node `parent`, except those that are local to a function."""
    for node in ast.iter_child_nodes(parent):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                continue
            case ast.ClassDef(name=name) | ast.TypeAlias(name=ast.Name(id=name)):
                yield name
            case ast.AnnAssign(target=ast.Name(id=name)) if ast.unparse(node.annotation).endswith("TypeAlias"):
                yield name
            case ast.Assign(targets=[ast.Name(id=name)]) if is_type_expression(node.value):
                if re.fullmatch(r"_?[A-Z]\w*", name) and not name.isupper():
                    yield name
        yield from list_type_names(node)


def test_list_type_names_finds_classes_and_aliases_outside_functions():
    source = """
class Outer:
    class Nested: ...
if TYPE_CHECKING:
    Union = int | str
type Statement = int
_Generic = list[int]
Identifier = NewType("Identifier", int)
CONSTANT = sizes[0]
def create_stub():
    class Local: ...
"""
    expected = ["Outer", "Nested", "Union", "Statement", "_Generic", "Identifier"]
    assert list(list_type_names(ast.parse(source))) == expected


def test_no_package_exceeds_the_module_limit():
    module_counts = Counter(str(path.parent) for path in SOURCE_PATHS)
    assert {package: count for package, count in module_counts.items() if count > MAX_MODULE_COUNT} == {}


def test_class_and_type_alias_names_are_unique():
    paths_by_name = defaultdict(list)
    for path in SOURCE_PATHS:
        if path != TENSORRT_STUB_PATH:
            for name in list_type_names(ast.parse((ROOT / path).read_bytes())):
                paths_by_name[name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}

"""Generate docs/api.md from the docstrings of the public names. Run `make docs`."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

OUTPUT_PATH = Path(__file__).with_name("api.md")
PUBLIC_MODULES = ("trtship", "trtship.runtime", "trtship.ray")
# Users get these from the public functions, and never import them.
RETURNED_TYPES = (
    "trtship.bundle.store.Bundle",
    "trtship.runtime.backends.execution_config.ExecutionConfig",
    "trtship.evaluation.report.Evaluation",
    "trtship.evaluation.diagnosis.StageComparison",
    "trtship.benchmarks.report.BenchmarkReport",
    "trtship.training.run.TrainingResult",
)
_HEADER = """# API reference

`make docs` generates this page from the docstrings. [Runtime](runtime.md), [Converting](converting.md) and
[INT8](int8.md) have examples."""
_LINE_WIDTH = 100


def list_public_objects() -> dict[str, Any]:
    """Each public function and class under its shortest import path, then the returned types under their names."""
    package = griffe.load("trtship", search_paths=[OUTPUT_PATH.parents[1]], docstring_parser="google")
    modules, objects = package.modules_collection, dict[str, tuple[str, Any]]()
    for module_path in PUBLIC_MODULES:
        for name in map(str, modules[module_path].exports):
            target = modules[module_path][name].final_target
            objects.setdefault(target.path, (f"{module_path}.{name}", target))
    return dict(objects.values()) | {path.rpartition(".")[2]: modules[path] for path in RETURNED_TYPES}


def list_documented_members(owner: Any) -> list[Any]:
    """The public methods and properties of a class that have docstrings, including inherited ones."""
    members = owner.all_members.values() if owner.is_class else ()
    return [member for member in members if not member.name.startswith("_") and member.has_docstring]


def generate_page() -> str:
    blocks = [_HEADER]
    for path, public_object in list_public_objects().items():
        blocks += [f"## {path}", *_format_object(public_object)]
        if public_object.name != "Bundle":  # its methods are internal
            for member in list_documented_members(public_object):
                blocks += [f"### {public_object.name}.{member.name}", *_format_object(member)]
    return "\n\n".join(blocks) + "\n"


def _format_object(public_object: Any) -> Iterator[str]:
    if public_object.is_function:
        yield f"```text\n{_format_signature(public_object)}\n```"
    elif public_object.is_class and (bases := [base for base in public_object.bases if "Error" in str(base)]):
        yield f"A subclass of `{bases[0]}`."
    for section in public_object.docstring.parsed:
        title = section.kind.value.capitalize()
        if title == "Text":
            yield section.value
        elif title in ("Returns", "Yields"):
            yield f"**{title}:** {' '.join(_join_lines(item.description) for item in section.value)}"
        else:
            rows = [
                f"| `{getattr(item, 'name', item.annotation)}` | {_join_lines(item.description)} |"
                for item in section.value
            ]
            yield "\n".join([f"| {title} | |", "|---|---|", *rows])


def _format_signature(function: Any) -> str:
    parameters: list[str] = []
    for parameter in function.parameters:
        if parameter.kind == griffe.ParameterKind.keyword_only and "*" not in parameters:
            parameters.append("*")
        if parameter.kind == griffe.ParameterKind.var_keyword:
            parameters.append(f"**{parameter.name}")
        elif parameter.name not in ("self", "cls"):
            default = "" if parameter.default is None else f" = {parameter.default}"
            parameters.append(f"{parameter.name}: {parameter.annotation}{default}")
    prefix, suffix = f"{'async ' * ('async' in function.labels)}{function.name}(", f") -> {function.returns}"
    line = prefix + ", ".join(parameters) + suffix
    return line if len(line) <= _LINE_WIDTH else "\n".join([prefix, *(f"    {text}," for text in parameters), suffix])


def _join_lines(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


if __name__ == "__main__":
    logging.basicConfig()  # griffe warns about a docstring that does not match its signature
    OUTPUT_PATH.write_text(generate_page())

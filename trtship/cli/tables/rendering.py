"""Plain-text tables, legends and paragraphs of at most `MAX_LINE_WIDTH` terminal cells per line."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

MAX_LINE_WIDTH = 100
_MIN_WRAP_WIDTH = 16
_COLUMN_SEPARATOR = "  "


@dataclass(frozen=True)
class TableColumn:
    heading: str
    legend: str  # the explanation that is printed under the table
    cells: Sequence[str]
    is_numeric: bool = True  # numeric columns are right-aligned, and text columns are left-aligned
    can_wrap: bool = False  # whether the heading and the cells may be word-wrapped to fit `MAX_LINE_WIDTH`


def print_table(title: str, columns: Sequence[TableColumn]) -> None:
    """Print a table and its legend, omitting columns whose cells are all empty.

    If the columns do not fit `MAX_LINE_WIDTH` after wrapping, the remaining ones continue in another table that
    repeats the first column. No cell is truncated.
    """
    columns = [
        replace(column, cells=[escape_control_characters(cell) for cell in column.cells])
        for column in columns
        if any(column.cells)
    ]
    if not columns:
        return
    column_count = len(columns)
    while column_count > 2 and _compute_table_width(_fit_column_widths(columns[:column_count])) > MAX_LINE_WIDTH:
        column_count -= 1
    print()
    print_paragraph(title)
    _print_rows(columns[:column_count])
    _print_legend(columns[:column_count])
    if column_count < len(columns):
        print_table(f"{title.removesuffix(' (continued)')} (continued)", [columns[0], *columns[column_count:]])


def print_paragraph(text: str, prefix: str = "", indent: int = 0) -> None:
    """Print `text` word-wrapped, with `prefix` before the first line and `indent` spaces before the others."""
    lines = _wrap_text(escape_control_characters(text), MAX_LINE_WIDTH - max(len(prefix), indent))
    print(prefix + ("\n" + " " * indent).join(lines))


def format_optional(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def truncate_text(text: str, max_width: int) -> str:
    """Shorten `text` to `max_width` terminal cells, ending in "..." if anything was removed."""
    text = escape_control_characters(text)
    return text if cell_len(text) <= max_width else set_cell_size(text, max_width - 3).rstrip() + "..."


def escape_control_characters(text: str) -> str:
    """Escape unprintable characters, so that a label from an untrusted checkpoint cannot inject terminal sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _wrap_text(text: str, width: int) -> list[str]:
    if cell_len(text) <= width:
        return [text]
    from rich.console import Console  # slow to import, and needed only for long text
    from rich.text import Text

    return [line.plain.rstrip() for line in Text(text).wrap(Console(), width, overflow="fold")]


def _compute_table_width(column_widths: Sequence[int]) -> int:
    return sum(column_widths) + len(_COLUMN_SEPARATOR) * (len(column_widths) - 1)


def _fit_column_widths(columns: Sequence[TableColumn]) -> list[int]:
    """Narrow the widest wrappable column, down to `_MIN_WRAP_WIDTH`, until the table fits `MAX_LINE_WIDTH`."""
    widths = [max(map(cell_len, [column.heading, *column.cells])) for column in columns]
    while _compute_table_width(widths) > MAX_LINE_WIDTH:
        indices = [index for index, column in enumerate(columns) if column.can_wrap and widths[index] > _MIN_WRAP_WIDTH]
        if not indices:
            break
        widths[max(indices, key=widths.__getitem__)] -= 1
    return widths


def _print_rows(columns: Sequence[TableColumn]) -> None:
    widths = _fit_column_widths(columns)

    def print_row(cells: Sequence[str]) -> None:
        for line_cells in zip_longest(*map(_wrap_text, cells, widths), fillvalue=""):
            print(_COLUMN_SEPARATOR.join(map(_align_cell, line_cells, widths, columns)).rstrip())

    print_row([column.heading for column in columns])
    print(_COLUMN_SEPARATOR.join("-" * width for width in widths))
    for row in zip(*(column.cells for column in columns), strict=True):
        print_row(row)


def _align_cell(cell: str, width: int, column: TableColumn) -> str:
    padding = " " * (width - cell_len(cell))
    return padding + cell if column.is_numeric else cell + padding


def _print_legend(columns: Sequence[TableColumn]) -> None:
    """Print one entry for each distinct legend, prefixed with the headings of the columns that share it."""
    headings_by_legend = defaultdict[str, list[str]](list)
    for column in columns:
        headings_by_legend[column.legend].append(column.heading)
    print()
    for legend, headings in headings_by_legend.items():
        print_paragraph(f"{', '.join(headings)}: {legend}", prefix="  ", indent=4)

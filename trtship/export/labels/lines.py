"""Parses a labels file with one class per line, with or without a column of class indices."""

import re
from collections.abc import Sequence

from trtship.errors import ExportError
from trtship.export.labels.indices import order_by_index

_INDEX = r"[\"']?(?P<index>[0-9]{1,9})(?:\.0)?[\"']?"
_DELIMITER = r" *[:,;=|\t]\s*"
# In order of precedence. The flag is whether the delimiter is also common inside a name, as in "7 up" or "stage 2".
_LINE_PATTERNS = (
    (re.compile(rf"{_INDEX}(?:{_DELIMITER}|[.)] +| +- +)(?P<name>.+)"), False),
    (re.compile(rf"(?P<name>.+?){_DELIMITER}{_INDEX}"), False),
    (re.compile(rf"{_INDEX}\s+(?P<name>.+)"), True),
    (re.compile(rf"(?P<name>.+?)\s+{_INDEX}"), True),
)
_COLUMN_NAME = r"\"?(?:(?:class|label|category|display)[ _]?)?(?:id|index|idx|name|label|class|category)\"?"
_HEADER_PATTERN = re.compile(rf"(?:{_COLUMN_NAME})?[:,;=|\s]+{_COLUMN_NAME}|sep=.?", re.IGNORECASE)
# With fewer distinct names than this, the numbers are what tells the classes apart, as in "1 star" to "5 stars".
_MIN_DISTINCT_NAME_FRACTION = 0.9


def parse_lines(text: str, source: str) -> list[str]:
    """Return the class names in class order. Raises ExportError if the lines are numbered, but not from 0 to n - 1."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    # A spreadsheet pads rows with delimiters, and may add a header.
    rows = [row for line in lines if not line.startswith("#") and (row := line.rstrip(",;\t "))]
    while rows and _HEADER_PATTERN.fullmatch(rows[0]):
        del rows[0]
    for pattern, is_weak_delimiter in _LINE_PATTERNS:
        matches = list(map(pattern.fullmatch, rows))
        entries = [(int(match["index"]), _remove_quotes(match["name"])) for match in matches if match]
        if not _has_index_column(entries, is_weak_delimiter):
            continue
        if len(entries) == len(rows):
            return order_by_index(entries, source)
        if len(entries) > max(1, len(rows) / 2):
            raise ExportError(
                f"{source} has a class index in {len(entries)} lines, but none in {rows[matches.index(None)]!r}; "
                "expected an index in every line or in none.",
                remedy="Number or remove that line. If the numbers are part of the names, pass a JSON list of names.",
            )
    return lines


def _has_index_column(entries: Sequence[tuple[int, str]], is_weak_delimiter: bool) -> bool:
    """Return whether the numbers in `entries` are class indices, valid or not, instead of parts of the names."""
    if not entries:
        return False
    indices, names = [index for index, _ in entries], [name for _, name in entries]
    is_numbered = 0 in indices or (len(indices) > 1 and sorted(indices) == list(range(1, len(indices) + 1)))
    if not is_weak_delimiter:
        # A digit on both sides of the delimiter is a ratio or a thousands separator, as in "16:9" or "1,000 yen".
        return is_numbered or not all(name[:1].isdigit() or name[-1:].isdigit() for name in names)
    return is_numbered and len(set(names)) >= _MIN_DISTINCT_NAME_FRACTION * len(names)


def _remove_quotes(name: str) -> str:
    match = re.fullmatch(r"([\"'])(.*)\1", name)
    return match[2].replace(match[1] * 2, match[1]) if match else name

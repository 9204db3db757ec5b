"""Orders class names by their explicit indices."""

from collections import Counter
from collections.abc import Sequence

from trtship.errors import ExportError, format_truncated_list

_LITERAL_NAMES_REMEDY = 'If the numbers are part of the names, pass a JSON list such as ["1 euro", "2 cents"].'


def order_by_index[Name](entries: Sequence[tuple[int, Name]], source: str) -> list[Name]:
    """Return the names of `(index, name)` entries. Raises ExportError unless the indices are 0 to n - 1, each once."""
    counts, entry_count = Counter(index for index, _ in entries), len(entries)
    if sorted(counts) == list(range(entry_count)):
        return [name for _, name in sorted(entries, key=lambda entry: entry[0])]
    remedy = "Give each of the model's outputs one name."
    if repeated_indices := [index for index, count in counts.items() if count > 1]:
        problem = f"repeats the class index {format_truncated_list(repeated_indices)}"
    elif sorted(counts) == list(range(1, entry_count + 1)):
        problem = f"numbers the classes from 1 to {entry_count}"
        remedy = "Subtract 1 from each index, or add a name for index 0 if the model has a background class."
    else:
        problem = f"has no class index {format_truncated_list(sorted(set(range(entry_count)) - set(counts)))}"
    raise ExportError(
        f"{source} {problem}; expected each index from 0 to {entry_count - 1} once.",
        remedy=f"{remedy} {_LITERAL_NAMES_REMEDY}",
    )

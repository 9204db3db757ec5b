"""The output of `diagnose`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trtship.cli.tables.rendering import TableColumn, format_optional, print_paragraph, print_table

if TYPE_CHECKING:
    from trtship.evaluation.diagnosis import StageComparison


def print_stage_comparisons(comparisons: Sequence["StageComparison"]) -> None:
    columns = [
        TableColumn("stage", "The conversion stage.", [row.stage for row in comparisons], is_numeric=False),
        TableColumn(
            "subject",
            "The graph or backend under test.",
            [row.subject for row in comparisons],
            is_numeric=False,
            can_wrap=True,
        ),
        TableColumn(
            "reference",
            "The model or graph that the subject was derived from.",
            [row.against for row in comparisons],
            is_numeric=False,
        ),
        TableColumn(
            "error",
            "The largest RMS error of any output, relative to the reference's RMS value. For INT8 predictions, 100% "
            "minus their agreement with the reference.",
            [format_optional(row.error, ".3%") or "not finite" for row in comparisons],
        ),
        TableColumn("limit", "The maximum allowed error.", [f"{row.limit:.1%}" for row in comparisons]),
        TableColumn(
            "result",
            "Whether the subject passed. It fails if the error exceeds the limit or if it missed its accuracy budget.",
            ["DIFFERS" if row.differs else "ok" for row in comparisons],
            is_numeric=False,
        ),
    ]
    print_table("Output comparison by stage", columns)
    print()
    mismatches = [row for row in comparisons if row.differs]
    for row in mismatches:
        print_paragraph(f"{row.stage} stage: {row.subject} differs from {row.against}.", indent=2)
        if row.layers:
            print_paragraph(f"First mismatched layers: {', '.join(map(str, row.layers))}", prefix="  ", indent=4)
    if not mismatches:
        print("Every stage is within its limit.")

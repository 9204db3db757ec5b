"""The output of `doctor`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trtship.cli.tables.rendering import TableColumn, print_table

if TYPE_CHECKING:
    from trtship.doctor import Finding


def print_findings(findings: Sequence["Finding"]) -> None:
    columns = [
        TableColumn(
            "component",
            "The hardware, library or capability that was checked.",
            [finding.subject for finding in findings],
            is_numeric=False,
        ),
        TableColumn(
            "state",
            "ok, absent (optional and not installed) or problem (the exit status is 1).",
            [finding.state for finding in findings],
            is_numeric=False,
        ),
        TableColumn(
            "details",
            "The model or version, the purpose of an absent library, or the cause of a problem.",
            [" ".join(finding.detail.split()) for finding in findings],
            is_numeric=False,
            can_wrap=True,
        ),
    ]
    print_table("Environment", columns)
    for finding in findings:
        if finding.remedy:
            # A remedy is not wrapped, so that its command can be copied.
            print(f"\n{finding.subject} ({finding.state}):\n  {finding.remedy}")

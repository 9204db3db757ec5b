"""The `inspect` and `doctor` commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from typer import Exit

from trtship.cli import options
from trtship.cli.console import print_json, show_progress_bars
from trtship.cli.tables.doctor import print_findings
from trtship.cli.tables.inspection import print_inspection
from trtship.errors import BudgetError, BundleError, IncompleteBuildError
from trtship.inspection import inspect_bundle


def show_bundle(
    bundle: options.BundleArgument, as_json: options.JsonOption = False, verbose: options.VerboseOption = False
) -> None:
    """Print a bundle's contents and verify each file's hash.

    Exits with status 1 if a file is missing or corrupt.
    """
    inspection = inspect_bundle(bundle)
    if as_json:
        print_json(inspection.to_dict())
    else:
        print_inspection(inspection)
    if inspection.integrity_errors:
        raise BundleError("\n".join(inspection.integrity_errors.values()))


@contextmanager
def show_bundle_on_exit(bundle_path: str, as_json: bool) -> Iterator[None]:
    """Display progress bars while the block writes a bundle, then print that bundle as `inspect` does.

    It is also printed after a BudgetError or an IncompleteBuildError, which are raised after the bundle is written.
    """
    try:
        with show_progress_bars():
            yield
    except (BudgetError, IncompleteBuildError):
        show_bundle(bundle_path, as_json)
        raise
    show_bundle(bundle_path, as_json)


def show_environment(as_json: options.JsonOption = False, verbose: options.VerboseOption = False) -> None:
    """Check the NVIDIA driver, the GPU and the installed libraries.

    Prints a remedy for each problem, and exits with status 1 if there is any.
    """
    from trtship.doctor import ComponentState, check_environment

    findings = check_environment()
    if as_json:
        print_json({"findings": [asdict(finding) for finding in findings]})
    else:
        print_findings(findings)
    if any(finding.state == ComponentState.PROBLEM for finding in findings):
        raise Exit(1)

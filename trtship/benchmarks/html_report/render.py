"""Rendering template.html. Jinja escapes every value except the SVG plots, whose text Matplotlib escapes."""

from collections.abc import Mapping, Sequence
from functools import partial
from importlib import resources

import jinja2

from trtship.benchmarks.accuracy import compute_accuracy_drop, get_accuracy_budget
from trtship.benchmarks.html_report import speed_plots
from trtship.benchmarks.html_report.accuracy_plots import ACCURACY_SECTIONS
from trtship.benchmarks.html_report.details import ReportDetails
from trtship.benchmarks.html_report.thumbnails import create_thumbnail_url
from trtship.benchmarks.report import BenchmarkReport
from trtship.benchmarks.tasks import TASKS
from trtship.bundle import Bundle
from trtship.evaluation.tasks import get_metric_name


def render_report(
    bundle: Bundle, report: BenchmarkReport, details: ReportDetails, latency_samples: Mapping[str, Sequence[float]]
) -> bytes:
    """Return the report as UTF-8 HTML. An undefined name in the template raises `jinja2.UndefinedError`.

    `latency_samples` holds the seconds of each end-to-end call at batch size 1, by result name. Only the results
    that it names are plotted.
    """
    manifest = bundle.manifest
    task = TASKS[manifest.description.task]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(resources.files(__package__).joinpath("template.html").read_text("utf-8"))
    html = template.render(
        bundle_name=bundle.path.resolve().name,
        task=task,
        metric=get_metric_name(manifest.description.task),
        budget=get_accuracy_budget(manifest),
        report=report,
        details=details,
        latency_samples=latency_samples,
        drops={result.name: compute_accuracy_drop(result, report.rows, manifest) for result in report.rows},
        plotted_results=[result for result in report.rows if result.name in latency_samples],
        speed_plots=speed_plots,
        accuracy_section=ACCURACY_SECTIONS[task.accuracy_plot] if task.accuracy_plot else None,
        create_thumbnail_url=partial(create_thumbnail_url, task),
    )
    return html.encode(errors="replace")  # a file name that is not valid UTF-8 contains surrogates

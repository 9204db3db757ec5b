"""The HTML report, and the measurements that only it shows."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import trtship
from tests.benchmarks.results import create_result
from tests.browser import HTML_INJECTION, open_sandboxed_page
from tests.synthetic_images import create_scene, write_model_labelled_dataset
from trtship.benchmarks.html_report.details import ReportDetails
from trtship.benchmarks.html_report.disagreements import find_disagreements
from trtship.benchmarks.html_report.layer_profiling import profile_layers
from trtship.benchmarks.html_report.render import render_report
from trtship.benchmarks.recommendation import recommend_config
from trtship.benchmarks.report import BenchmarkReport
from trtship.benchmarks.runners import BenchmarkConfig
from trtship.benchmarks.tasks import TASKS
from trtship.bundle import Bundle, Precision, Task
from trtship.engines.builder import build
from trtship.runtime.imaging.decoding import preprocess_image

SPECIAL_CHARACTER_LABELS = [HTML_INJECTION, "$1 or $_^", "火 <!-- & ]]>"]


def create_stub_model(results):
    return SimpleNamespace(stream=lambda images, **options: iter(results))


def create_classes(top_score):
    return trtship.Classes(np.float32([top_score, 1 - top_score]), np.arange(2), ("a", "b"))


def create_detections(*scores):
    """Disjoint boxes of one class."""
    xyxy = np.float32([[20 * index, 0, 20 * index + 9, 9] for index in range(len(scores))]).reshape(-1, 4)
    return trtship.Detections(np.float32(scores), np.zeros(len(scores), int), ("a",), xyxy, len(scores))


def test_classifier_report_is_self_contained_and_escapes_labels(bundle, tmp_path):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["description"]["labels"] = SPECIAL_CHARACTER_LABELS
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    dataset_directory = write_model_labelled_dataset(bundle, tmp_path / "data", 12)
    for label, path in zip(SPECIAL_CHARACTER_LABELS, sorted(dataset_directory.glob("*/*")), strict=False):
        (dataset_directory / label).mkdir(exist_ok=True)
        path.rename(dataset_directory / label / path.name)
    for path in list(dataset_directory.glob("*/*")):
        path.rename(path.with_name(HTML_INJECTION + path.name))
    html_path = tmp_path / "new/report.html"
    report = trtship.bench(
        bundle, data=dataset_directory, device="cpu", batch_sizes=[2], seconds=0.02, report=html_path
    )
    with open_sandboxed_page(html_path.as_uri()) as page:
        page.goto(html_path.as_uri())
        assert page.locator("h2").first.inner_text() == report.recommendation.headline
        assert page.locator("svg").count() == 7 and page.title().endswith("benchmark")
        assert page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)") == [120] * 12
        assert page.locator("h3").first.inner_text().startswith(HTML_INJECTION)
        assert set(SPECIAL_CHARACTER_LABELS[1:]) <= set(page.locator("svg text").all_text_contents())
        cells = page.locator(".recommended td").all_inner_texts()
        recommended = next(result for result in report.rows if result.name == cells[0])
        assert cells[1] == f"{recommended.latency_ms:.2f}"
        assert len(cells) == page.locator("th").count()


@pytest.mark.parametrize("has_dataset", [False, True])
@pytest.mark.parametrize("regressions", [[], ["tensorrt fp16: regressed."]])
def test_gpu_report_has_legend_for_every_column_and_positive_drop(classifier_bundle, has_dataset, regressions):
    """Also renders the template's branches for missing details, in which an undefined name would raise."""
    bundle = Bundle.open(classifier_bundle)
    results = [
        create_result("pytorch fp32", 50, 80 if has_dataset else None, gpu_mib=900),
        create_result("tensorrt int8", 2, 79.75 if has_dataset else None, gpu_mib=300),
    ]
    report = BenchmarkReport(
        rows=results,
        metric="top-1" if has_dataset else None,
        scored_images=10 * has_dataset,
        recommendation=recommend_config(results, bundle.manifest),
        notes=[],
        hardware={"cpu": "test cpu", "gpu": "test gpu", "system": "Linux"},
        versions={},
        settings={"seconds": 1, "timed_images": 1},
        regressions=regressions,
    )
    names = [result.name for result in results]
    details = ReportDetails({name: [1] * 4 for name in names}, None, [], "tensorrt", None, names, [], [], 1)
    html = render_report(bundle, report, details, {name: [0.001] for name in names}).decode()
    headings = re.findall(r"<th>([^<\n]+)", html)
    assert "GPU (MiB)" in headings and headings == re.findall(r"<dt>([^<]+)<dd>\w", html)
    int8_cells = re.findall(r"<td>([^<\n]*)", html.partition("</table>")[0].rpartition("<tr")[2])
    expected_drop = 0.25 if has_dataset else bundle.manifest.find_check("tensorrt", Precision.INT8).drop
    assert len(int8_cells) == len(headings) and int8_cells[-1] == f"{expected_drop:z.2f}"
    assert (regressions[0] if regressions else "No regressions") in html


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", pytest.param("tensorrt", marks=pytest.mark.cuda)])
def test_profile_layers_reports_pytorch_module_names(classifier_bundle, tmp_path, backend):
    bundle_path = shutil.copytree(classifier_bundle, tmp_path / "copy.bundle")
    if on_gpu := backend == "tensorrt":
        build(bundle_path, precision="int8")
    bundle, config = Bundle.open(bundle_path), BenchmarkConfig(backend, Precision.INT8, 0 if on_gpu else None)
    pixels = preprocess_image(create_scene(0), bundle.manifest.description.preprocessing)
    layers = profile_layers(bundle, config, pixels)
    assert layers and (on_gpu or {"branch.0", "last.0"} <= {layer.name for layer in layers})


def test_find_disagreements_sorts_by_score_change_and_omits_identical_results():
    reference, candidate = (create_stub_model(map(create_classes, scores)) for scores in ([0.9] * 3, [0.8, 0.9, 0.6]))
    paths = ["small change", "identical", "large change"]
    disagreements, image_count = find_disagreements(TASKS[Task.CLASSIFY], reference, candidate, paths)
    actual = [(disagreement.path, round(disagreement.diff.max_score_change, 3)) for disagreement in disagreements]
    assert actual == [("large change", 0.3), ("small change", 0.1)] and image_count == 3


def test_find_disagreements_ranks_missing_box_above_many_small_changes():
    scores_by_path = {
        "small changes": ([0.9] * 20, [0.85] * 20),
        "missing box": ([0.9, 0.4], [0.9]),
        "below threshold": ([0.2], []),
        "empty": ([], []),
    }
    reference, candidate = (
        create_stub_model([create_detections(*scores) for scores in model_scores])
        for model_scores in zip(*scores_by_path.values(), strict=True)
    )
    disagreements, _ = find_disagreements(TASKS[Task.DETECT], reference, candidate, list(scores_by_path))
    assert [disagreement.path for disagreement in disagreements] == ["missing box", "small changes"]
    diff = disagreements[0].diff
    assert (diff.expected.confidence.tolist(), len(diff.actual)) == ([pytest.approx(0.4)], 0)

"""The manual's commands, snippets and examples run, and its links, options and API reference are current."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from warcio.warcwriter import WARCWriter

import trtship
from docs import generate_api
from tests import networks
from tests.serving.servers import ServerProcess
from tests.synthetic_images import write_model_labelled_dataset
from trtship.cli import app
from trtship.serving.ray.cluster import use_private_environment

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
OPTION_PATTERN = r"--[a-z][a-z0-9-]+"
THIRD_PARTY_OPTIONS = {"--no-deps", "--data-binary", "--now", "--build-arg", "--gpus", "--stop-timeout"}
DEVELOPER_OPTIONS = {"--dry-run", "--rounds", "--test-driver"}


def find_code_blocks(language, page_name=None):
    return [
        (page.name, code)
        for page, text in PAGES.items()
        for code in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)
        if page_name in (None, page.name)
    ]


SNIPPETS = [
    pytest.param(code, id=name) for name, code in find_code_blocks("python") if name not in ("scaling.md", "serving.md")
]
COMMANDS = [
    (name, line)
    for name, code in find_code_blocks("sh")
    for line in code.splitlines()
    if re.search(r"(^|\| )trtship ", line)
]
# Serving, Ray and training have separate tests, and reports.md has a superset of the README's bench command.
SKIPPED_PATTERN = r"trtship serve|--ray|safetensors|report.html$"
RUNNABLE_COMMANDS = [
    (name, line) for name, line in COMMANDS if "fire.bundle" in line and not re.search(SKIPPED_PATTERN, line)
]


@pytest.fixture
def working_directory(classifier_bundle, detector_bundle, images, tmp_path, monkeypatch):
    """The current directory, with the files that the manual refers to."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(detector_bundle, "fire.bundle")
    shutil.copytree(classifier_bundle, "screen.bundle")
    shutil.copy(images / "000.jpg", "photo.jpg")
    for name in ("images", "uploads", "more-photos"):
        shutil.copytree(images, name)
    return tmp_path


@pytest.fixture(scope="module")
def public_objects():
    return generate_api.list_public_objects()


@pytest.mark.parametrize("page", sorted({name for name, _ in RUNNABLE_COMMANDS}))
def test_commands_run(page, working_directory, classifier_bundle, detector_bundle):
    if page == "reports.md":  # this bundle has no source model, so bench skips PyTorch and is faster
        shutil.rmtree("fire.bundle")
        write_model_labelled_dataset(shutil.copytree(classifier_bundle, "fire.bundle"), Path("labelled"), 8)
    shutil.copy(detector_bundle.with_name("best.pt"), working_directory)
    Path("stamp").touch()
    os.utime("stamp", (0, 0))
    with Path("crawl.warc.gz").open("wb") as file, Path("photo.jpg").open("rb") as photo:
        (writer := WARCWriter(file)).write_record(writer.create_warc_record("http://a.example/", "resource", photo))
    shutil.copy("crawl.warc.gz", "crawl-1.warc.gz")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for line in (line for name, line in RUNNABLE_COMMANDS if name == page):
        command = line.replace("trtship bench", "trtship bench --seconds 0.01 --tolerance inf")
        process = subprocess.run(["bash", "-c", command], capture_output=True, text=True, env=environment)
        assert process.returncode == 0, (line, process.stderr)
        assert all(Path(name).exists() for name in re.findall(r"(?:-o|--report) (\S+)", line))


def test_serving_commands_and_snippet_run(working_directory, capsys):
    (_, commands), (_, snippet) = (find_code_blocks(language, "serving.md")[0] for language in ("sh", "python"))
    serve_command, *requests = commands.splitlines()
    assert serve_command == "trtship serve fire.bundle --port 8000"
    with ServerProcess(working_directory / "fire.bundle") as server:
        for image_count, line in enumerate(requests, 1):
            command = line.replace("localhost:8000", server.address) + " --silent --noproxy '*'"
            assert subprocess.check_output(["bash", "-c", command]).count(b'"detections"') == image_count
        exec(snippet.replace("localhost:8000", server.address), {})
    assert capsys.readouterr().out.startswith("[10]")


def test_ray_snippet_matches_local_prediction(working_directory):
    ((_, code),) = find_code_blocks("python", "scaling.md")
    with use_private_environment():
        stdout = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"RAY_ADDRESS": "local"})
    (row,) = (json.loads(line) for line in stdout.splitlines() if line.startswith(b'{"source"'))
    expected = trtship.load("fire.bundle").predict(row["source"], confidence=0.4).to_dict()
    assert row == {"source": row["source"], **expected}


@pytest.mark.parametrize("code", SNIPPETS)
def test_python_snippets_run(code, working_directory, detector_bundle, capsys):
    if "dataset/" in code:
        write_model_labelled_dataset(detector_bundle, Path("dataset"), 16)
    namespace = {"trtship": trtship, "module": networks.create_classifier()}
    exec(code, namespace)
    if "trtship.convert" in code:
        assert trtship.load("fire.bundle", precision="int8", device="cpu").predict("photo.jpg").labels[0] in code
    elif "trtship.evaluate" in code:
        assert namespace["evaluation"].metrics["recall"] > 50 and capsys.readouterr().out
    elif "trtship.calibrate" in code:
        assert len(namespace["bundle"].manifest.checks) == 4 and capsys.readouterr().out
    elif "nms" in code:
        assert namespace["indices"].tolist() == [1] and namespace["pixels"].shape[2] == 3
    else:
        assert isinstance(namespace["detections"], trtship.Detections) and capsys.readouterr().out


def test_links_resolve_to_files_and_headings():
    links = [(page, *link) for page, text in PAGES.items() for link in re.findall(r"]\(([^)#]*)#?(.*?)\)", text)]
    assert links
    for page, file, anchor in links:
        text = (page.parent / (file or page.name)).read_text()
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert anchor in ("", *headings), (page.name, file, anchor)


def test_documented_options_exist(cli):
    names = [command.name or command.callback.__name__ for command in app.registered_commands]
    options = {name: set(re.findall(OPTION_PATTERN, cli(name, "--help")[1])) for name in names}
    for _, line in COMMANDS:
        name, arguments = re.search(r"trtship (\w+)([^#]*)", line).groups()
        assert set(re.findall(OPTION_PATTERN, arguments)) <= options[name], line
    mapping_path = ROOT / "docs/other-tools.md"  # its first column holds the other tools' options
    pages = PAGES | {mapping_path: re.sub(r"^\|[^|]*", "", PAGES[mapping_path], flags=re.MULTILINE)}
    documented = {option for text in pages.values() for option in re.findall(OPTION_PATTERN, text)}
    assert documented.difference(*options.values()) == THIRD_PARTY_OPTIONS | DEVELOPER_OPTIONS


def test_api_reference_is_up_to_date():
    assert generate_api.generate_page() == PAGES[generate_api.OUTPUT_PATH], "Run: make docs"


def test_public_docstrings_describe_parameters_and_return_values(public_objects):
    model_methods = [method for name, method in public_objects["trtship.Model"].functions.items() if name[0] != "_"]
    functions = [member for member in public_objects.values() if member.is_function]
    assert len(functions) > 10 and len(model_methods) > 5
    for function in (*functions, *model_methods):
        sections = {section.kind.value: section.value for section in function.docstring.parsed}
        documented = [parameter.name.lstrip("*") for parameter in sections.get("parameters", ())]
        assert documented == [parameter.name for parameter in function.parameters if parameter.name != "self"]
        assert str(function.returns) == "None" or sections.keys() & {"returns", "yields"}, function.path


def test_factory_example_converts(cli, tmp_path, images):
    file = str(ROOT / "examples/own_model.py")
    torch.save(networks.fit_batch_norms(runpy.run_path(file)["screener"](), 64).state_dict(), tmp_path / "best.pt")
    (tmp_path / "labels.txt").write_text("safe\nfire\n")
    options = ("--weights", tmp_path / "best.pt", "--labels", tmp_path / "labels.txt", "--size", 64)
    options += ("--normalization", "imagenet")
    assert cli("convert", f"{file}:screener", *options, "-o", tmp_path / "custom.bundle")[0] == 0
    assert sorted(trtship.load(tmp_path / "custom.bundle").predict(images / "000.jpg").labels) == ["fire", "safe"]


def test_screening_example_prints_matches_and_failures(classifier_bundle, images, tmp_path, monkeypatch, capsys):
    directory = Path(shutil.copytree(images, tmp_path / "uploads"))
    with trtship.load(classifier_bundle) as model:
        results = {path: model.predict(path) for path in sorted(directory.iterdir())}
        (failure,) = model.stream([b"<html>"])
    label = networks.CLASSES[0]
    scores = {path: result.confidence[result.labels.index(label)] for path, result in results.items()}
    threshold = sum(sorted(scores.values())[15:17]) / 2
    (directory / "page.jpg").write_text("<html>")
    monkeypatch.setattr(sys, "argv", ["", str(classifier_bundle), str(directory), label, f"--threshold={threshold}"])
    runpy.run_path(str(ROOT / "examples/screen_folder.py"), run_name="__main__")
    stdout, stderr = capsys.readouterr()
    assert stdout.splitlines() == [f"{score:.2f} {path}" for path, score in scores.items() if score > threshold] != []
    assert f"page.jpg: {failure.message}" in stderr

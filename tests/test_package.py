"""The wheel's contents and the extras in pyproject.toml."""

import re
import subprocess
import sys
import zipfile

from packaging.requirements import Requirement

from tests.install_check import EXTRAS, ROOT, SMOKE_TESTS


def test_wheel_contains_every_package_file(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        actual = {name for name in wheel.namelist() if ".dist-info" not in name}
    files = (path for path in (ROOT / "trtship").rglob("*") if path.is_file() and path.suffix != ".pyc")
    assert (
        actual == {str(path.relative_to(ROOT)) for path in files} > {"trtship/py.typed", "trtship/runtime/cuda/nms.cu"}
    )


def list_required_packages(extra_names):
    """Yield the distributions that the extras require, expanding references to other extras."""
    for requirement in map(Requirement, (line for name in extra_names for line in EXTRAS[name])):
        yield from list_required_packages(requirement.extras) if requirement.name == "trtship" else [requirement.name]


def test_documented_extras_never_install_both_onnxruntime_packages():
    paths = [ROOT / "README.md", ROOT / "Makefile", *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*")]
    extra_lists = re.findall(r"(?:'\.\[|trtship\[|EXTRAS=)([a-z,]+)", "".join(path.read_text() for path in paths))
    assert len(extra_lists) > 10 and set(SMOKE_TESTS) == set(EXTRAS) - {"dev"} | {""}
    for extra_list in extra_lists:
        assert not {"onnxruntime", "onnxruntime-gpu"} <= set(list_required_packages([*extra_list.split(","), "dev"])), (
            extra_list
        )

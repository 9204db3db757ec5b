"""The pip commands that are suggested for missing optional dependencies."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trtship import extras


def test_get_extra_name_returns_gpu_if_onnxruntime_gpu_is_installed(monkeypatch):
    monkeypatch.setattr(extras, "get_installed_versions", lambda: {"onnxruntime-gpu": "1"})
    assert extras.get_extra_name("onnxruntime") == "gpu"


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///a/b", "dir_info": {}}, "'.[ray]' (in the trtship checkout)"),
        (
            {"url": "file:///a/trtship-1%2Bx.whl", "archive_info": {}},
            "'trtship-1+x.whl[ray]' (in that file's directory)",
        ),
        (
            {"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "f00"}},
            "'trtship[ray] @ git+file://localhost/a@f00'",
        ),
    ],
)
def test_format_install_command_uses_the_installation_origin(monkeypatch, origin, expected):
    distribution = SimpleNamespace(read_text=lambda _: json.dumps(origin))
    monkeypatch.setattr(extras.metadata, "distributions", lambda name: [distribution])
    assert extras.format_install_command("ray") == f"pip install {expected}"


def test_cli_reports_the_install_command_for_a_missing_package(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from trtship.cli import main; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, "export", "a.pt", "-o", tmp_path / "b"], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.startswith("error: The package torch is not installed. Run: pip install '.[export]'")

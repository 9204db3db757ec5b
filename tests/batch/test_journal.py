import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from trtship.batch.journal import open_journal

pytestmark = pytest.mark.usefixtures("input_files")


def test_killed_job_resumes_without_missing_or_duplicate_rows(cli, classifier_bundle, tmp_path):
    command = [sys.executable, "-m", "trtship", "predict", classifier_bundle, "-", "-o", "out"]
    (tmp_path / "out").write_text("previous output\n")
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), b"in\n")
        while process.poll() is None and sum(path.read_text().count("\n") for path in tmp_path.glob("*.partial")) < 32:
            time.sleep(0.05)
        process.kill()
    assert (tmp_path / "out").read_text() == "previous output\n"
    resumed = subprocess.run(command, input="in\nin.tar\n", capture_output=True, text=True, check=True)
    assert "Resuming after 32 rows" in resumed.stderr and "1 of 64 inputs failed" in resumed.stderr
    assert (tmp_path / "out").read_text() == cli("predict", classifier_bundle, "in", "in.tar")[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "in.tar", "out"]


@pytest.mark.parametrize(
    ("modify_files", "options", "expected_request_count"),
    [
        (lambda: None, (), 24),
        (lambda: os.truncate("out.partial", Path("out.partial").stat().st_size - 9), (), 25),
        (lambda: shutil.copy("in/000.jpg", "in/030.jpg"), (), 34),
        (lambda: shutil.copy("in/000.jpg", "in/030a.jpg"), (), 34),
        (lambda: Path("in/030.jpg").unlink(), (), 33),
        (lambda: None, ("--top-k", 1), 64),
        (lambda: None, ("--precision", "fp32"), 64),
    ],
    ids=["unchanged", "truncated row", "modified input", "added input", "removed input", "option", "precision"],
)
def test_resumed_job_matches_uninterrupted_job(predict_command, modify_files, options, expected_request_count):
    predict_command("-o", "out", interrupt_after=40)
    modify_files()
    assert predict_command("-o", "out", *options) == (predict_command(*options)[0], expected_request_count)


def test_journal_lock_rejects_concurrent_job(cli, classifier_bundle, tmp_path):
    with open_journal(tmp_path / "out", ""):
        status, _, stderr = cli("predict", classifier_bundle, "in", "-o", "out")
    assert status == 1 and "Another run is writing out" in stderr

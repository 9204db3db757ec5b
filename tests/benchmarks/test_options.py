"""The options that `bench` rejects before it measures anything."""

import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--baseline existing.json -o existing.json", "-o would overwrite the --baseline file"),
        ("--report existing.json", "report must end in .html or .htm, got existing.json"),
        ("--report existing.json/report.html", "Check the path"),
        ("--baseline existing.json --tolerance 25", "tolerance must be a fraction from 0 to 2, or inf, got 25"),
        ("--baseline existing.json --max-drop 101", "max_drop must be from 0 to 100 points, got 101"),
        ("--max-drop 1", "max_drop=1 requires a baseline"),
        ("--batch-size 257", "Batch sizes must be from 1 to 256, got 257"),
        ("--seconds 0", "seconds must be greater than 0 and at most 3600, got 0"),
    ],
)
def test_bench_rejects_invalid_options(cli, classifier_bundle, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing.json").write_text("{}")
    status, _, stderr = cli("bench", classifier_bundle, *options.split())
    assert status == 1 and message in stderr
    assert (tmp_path / "existing.json").read_text() == "{}"

"""A second accuracy check of a bundle, and a check whose temporary directory is full."""

import io
import tempfile

import pytest
from msgspec.structs import replace

import trtship
from tests.synthetic_images import write_images
from trtship.bundle import Bundle, Verdict, update_bundle
from trtship.errors import CalibrationError
from trtship.evaluation.checks import validator
from trtship.evaluation.checks.verdicts import apply_budget


@pytest.fixture(scope="module")
def validation_images(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("validation"), 24, 500)


@pytest.fixture
def gpu_check(classifier_bundle):
    """An INT8 check from a GPU that met a budget of 5, with a drop of 1 to 3."""
    measurements = {"images": 60, "drop": 2.0, "low": 1.0, "high": 3.0, "estimate": 2.0, "scores": 1.0, "recall": 1.0}
    outcome = {"budget": 5.0, "verdict": Verdict.MET, "images_needed": None, "refusal": None}
    check = Bundle.open(classifier_bundle).manifest.checks[1]
    return replace(check, simulated=False, ran_on="a GPU", **measurements, **outcome)


def store_checks(bundle, check):
    with update_bundle(bundle) as writer:
        checks = (replace(check, backend=old.backend, precision=old.precision) for old in writer.manifest.checks)
        writer.manifest = replace(writer.manifest, checks=tuple(checks))


def test_retained_checks_are_judged_against_the_new_budget(bundle, gpu_check, validation_images, monkeypatch):
    load_bundle = validator.load_bundle_for_check

    def load_without_gpu(bundle, target, precision):
        checked_model = load_bundle(bundle, target, precision)
        return type(checked_model)(checked_model.model, "CPU", simulated=target == "tensorrt")

    monkeypatch.setattr(validator, "load_bundle_for_check", load_without_gpu)
    store_checks(bundle, gpu_check)
    with pytest.raises(trtship.BudgetError, match="int8 on tensorrt"):
        trtship.check(bundle, validation_images, max_drop=0.1, confidence=0.4)
    manifest = trtship.check(bundle, validation_images).manifest
    assert [check.budget for check in manifest.checks] == [0.1] * 4 and manifest.checks[2].confidence == 0.4
    assert [(check.ran_on, check.drop, check.verdict) for check in manifest.checks[:2]] == [("a GPU", 2, "missed")] * 2
    assert manifest.get_allowed_precisions("tensorrt", on_gpu=True) == ["fp32"]


def test_looser_budget_lifts_only_a_refusal_for_the_drop(gpu_check):
    missed_check = apply_budget(gpu_check, 0.5, None)
    assert apply_budget(missed_check, 5.0, None) == gpu_check
    assert "its recall is 80%" in apply_budget(replace(missed_check, recall=0.8), 5.0, None).refusal
    assert "its scores are 50%" in apply_budget(replace(missed_check, scores=0.5), 5.0, None).refusal
    assert apply_budget(gpu_check, 2.5, None).images_needed == 240


@pytest.mark.parametrize(("fp32", "cause"), [(None, "fewer images"), (90.0, "no labels")])
def test_weaker_check_reports_what_it_replaced(bundle, gpu_check, validation_images, caplog, fp32, cause):
    store_checks(bundle, replace(gpu_check, fp32=fp32))
    verdict = trtship.check(bundle, validation_images).manifest.checks[2].verdict
    (message,) = (message for message in caplog.messages if message.startswith("INT8 on onnxruntime was met on 60 "))
    assert f"is now {verdict} on 24 unlabelled images" in message and f"weaker, because it has {cause}" in message


def test_full_temporary_directory_is_named(bundle, images, snapshot, tmp_path, monkeypatch):
    original_files = snapshot(bundle)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: io.FileIO("/dev/full", "w"))  # writes fail with ENOSPC
    with pytest.raises(CalibrationError, match=rf"temporary directory {tmp_path}: No space left on device.*TMPDIR"):
        trtship.calibrate(bundle, images)
    assert snapshot(bundle) == original_files


def test_check_succeeds_on_a_bundle_with_only_fp32(bundle, validation_images, caplog):
    with update_bundle(bundle) as writer:
        files = {name: record for name, record in writer.manifest.files.items() if "16" not in name and "8" not in name}
        fields = {"checks": (), "default_precision": "fp32", "omitted_precisions": {"fp16": "It overflows."}}
        writer.manifest = replace(writer.manifest, files=files, **fields)
    assert trtship.check(bundle, validation_images, max_drop=1).manifest.checks == ()
    assert "no reduced precision to check. FP16 was omitted: It overflows." in caplog.text

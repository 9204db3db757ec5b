import json

import numpy as np
import pytest

import trtship
from tests.synthetic_images import create_scene, encode_image
from trtship.errors import OptionError
from trtship.runtime.imaging.decoding import Decoder
from trtship.runtime.postprocess.detection import DetectionPostprocessor

IMAGES = [encode_image(create_scene(seed)) for seed in range(12)]


def record_calls(monkeypatch, owner, name):
    """Wrap the method `name` of the class `owner`. Returns a list that gains one item for each call."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(name) or method(*arguments))
    return calls


@pytest.fixture(scope="module")
def scores(classifier_bundle):
    with trtship.load(classifier_bundle, precision="fp32") as model:
        return np.array([sum(result.confidence[result.class_id != 1]) for result in model.stream(IMAGES)])


def test_cascade_decodes_once_and_detects_only_passed_images(classifier_bundle, detector_bundle, scores, monkeypatch):
    with trtship.load(detector_bundle, precision="fp32") as detector:
        expected = detector.predict_batch(IMAGES, max_detections=3)
    decode_calls = record_calls(monkeypatch, Decoder, "_decode")
    detect_calls = record_calls(monkeypatch, DetectionPostprocessor, "_detect_objects")
    screen = trtship.Screen(classifier_bundle, ["fire", "knife"], float(np.median(scores)))
    with trtship.load(detector_bundle, precision="fp32", screen=screen, max_detections=3) as cascade:
        failure, *results = cascade.stream([b"<html>", *IMAGES])
    assert failure.kind == "not_an_image" and len(decode_calls) == 13 and len(detect_calls) == 6
    for result, unscreened, score in zip(results, expected, scores, strict=True):
        assert result.screen.score == pytest.approx(score, abs=1e-5)
        assert result.screen.passed == (score > screen.threshold)
        np.testing.assert_allclose(result.xyxy, unscreened.xyxy[: 3 * result.screen.passed], atol=0.01)


def test_predict_command_reports_screen_result(cli, classifier_bundle, detector_bundle, images):
    screen = ("--screen", classifier_bundle, "--screen-label", "fire", "--screen-threshold")
    rejected, passed = (
        json.loads(cli("predict", detector_bundle, images / "000.jpg", *screen, threshold)[1]) for threshold in (1, 0)
    )
    assert (rejected["screen"]["passed"], rejected["detections"]) == (False, [])
    assert passed["screen"] == {"score": rejected["screen"]["score"], "passed": True} and passed["detections"]


@pytest.mark.parametrize(
    ("labels", "threshold", "message"),
    [
        ("fier", 0.1, "no label 'fier'. Its labels include: fire"),
        ([], 0.1, "needs at least one label"),
        ("fire", 10, "fraction"),
    ],
)
def test_load_rejects_invalid_screen(classifier_bundle, detector_bundle, labels, threshold, message):
    with pytest.raises(OptionError, match=message):
        trtship.load(detector_bundle, screen=trtship.Screen(classifier_bundle, labels, threshold))


def test_load_rejects_swapped_cascade_bundles(classifier_bundle, detector_bundle):
    with pytest.raises(OptionError, match="a detector with a classifier"):
        trtship.load(classifier_bundle, screen=trtship.Screen(detector_bundle, "fire"))

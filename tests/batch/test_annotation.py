import json
import tarfile

import numpy as np
import pytest
from PIL import Image

from trtship.batch.annotation import can_annotate_task
from trtship.bundle import Task


def test_every_task_except_raw_has_annotator():
    assert [task for task in Task if not can_annotate_task(task)] == [Task.RAW]


@pytest.mark.usefixtures("input_files")
def test_draw_renders_boxes_and_sanitizes_member_names(cli, detector_bundle, tmp_path):
    Image.open("in/000.jpg").resize((600, 450)).save("large.png")
    with tarfile.open("members.tar", "w") as archive:
        for name in ("../../a.png", "other/a.png"):
            archive.add("large.png", name)
    options = ("--draw", "annotated", "--max-detections", 1)
    _, stdout, _ = cli("predict", detector_bundle, "in/001.jpg", "members.tar", *options)
    assert sorted(path.name for path in (tmp_path / "annotated").iterdir()) == ["000002-a.jpg", "000003-a.jpg"]
    annotated, original = (np.asarray(Image.open(name), int) for name in ("annotated/000002-a.jpg", "large.png"))
    changed_mask = np.abs(annotated - original).max(axis=2) > 25
    x1, y1, x2, y2 = map(round, json.loads(stdout.splitlines()[1])["detections"][0]["xyxy"])
    assert changed_mask[min(y2, 449), x1:x2].mean() > 0.7 and changed_mask[y1:y2, min(x2, 599)].mean() > 0.7
    assert changed_mask.mean() < 0.05


def test_resumed_job_annotates_every_image(predict_command, tmp_path):
    predict_command("-o", "out", "--draw", "annotated", interrupt_after=40)
    predict_command("-o", "out", "--draw", "annotated")
    assert sorted(int(path.name[:6]) for path in (tmp_path / "annotated").iterdir()) == [1, *range(3, 65)]

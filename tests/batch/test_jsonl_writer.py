import pytest


@pytest.mark.usefixtures("input_files")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in -o notes", "notes.partial already exists and is not a trtship journal"),
        ("-o in.tar in", "cannot replace in.tar"),
        ("in --draw in/annotated", "would be read as inputs"),
        ("in --screen-label fire", "Add --screen"),
    ],
)
def test_predict_rejects_invalid_arguments_without_modifying_files(
    cli, classifier_bundle, tmp_path, snapshot, arguments, message
):
    (tmp_path / "notes.partial").write_text("unrelated file")
    expected = snapshot(tmp_path)
    status, _, stderr = cli("predict", classifier_bundle, *arguments.split())
    assert status == 1 and message in stderr and snapshot(tmp_path) == expected

from hypothesis import given
from hypothesis import strategies as st

from trtship.export.labels import read_labels


@given(
    names=st.lists(st.from_regex(r"[a-zé火]+( [a-z]+)?", fullmatch=True), min_size=1),
    line_ending=st.sampled_from(["\n", "\r\n", "\r", " \t\n"]),
    bom=st.sampled_from(["", "\ufeff"]),
    trailing_count=st.integers(0, 3),
)
def test_read_labels_ignores_bom_line_endings_and_blank_lines(tmp_path, names, line_ending, bom, trailing_count):
    (tmp_path / "labels.txt").write_bytes((bom + line_ending.join(names) + line_ending * trailing_count).encode())
    assert list(read_labels(tmp_path / "labels.txt").names) == names

from trtship.batch.directories import list_images


def test_list_images_skips_hidden_files_and_symlink_cycles(tmp_path):
    (tmp_path / "child").mkdir()
    (tmp_path / "child" / "parent").symlink_to(tmp_path)
    for name in (".DS_Store", "Thumbs.db", "._x.jpg", "x.JPG", "child/y.webp"):
        (tmp_path / name).touch()
    assert list_images(tmp_path) == [tmp_path / "x.JPG", tmp_path / "child/y.webp"]

import json

import pytest

from trtship.bundle.atomic import lock_directory
from trtship.errors import TrainingError


def test_train_replaces_existing_files_only_with_overwrite(tiny_trainer, tmp_path, snapshot):
    tiny_trainer()
    (tmp_path / "existing").write_text("unrelated file")
    (tmp_path / "unrelated.run").mkdir()
    (tmp_path / "unrelated.run/notes").write_text("unrelated file")
    original_files = snapshot(tmp_path)
    with pytest.raises(TrainingError, match=r"different settings: epochs was 2.*--overwrite"):
        tiny_trainer(epochs=3)
    with pytest.raises(TrainingError, match="already exists"):
        tiny_trainer("existing")
    with pytest.raises(TrainingError, match="not a trtship run directory"):
        tiny_trainer("unrelated", overwrite=True)
    with lock_directory(tmp_path / "model.safetensors.run"), pytest.raises(TrainingError, match="Another process"):
        tiny_trainer(epochs=3, overwrite=True)
    assert snapshot(tmp_path) == original_files
    tiny_trainer(epochs=3, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() != original_files[tmp_path / "model.safetensors"]


def test_settings_file_has_keys_of_earlier_releases(tiny_trainer, tmp_path):
    tiny_trainer("model")
    settings = json.loads((tmp_path / "model.run/settings.json").read_text())
    expected = {"architecture": "tiny", "weights": "random", "size": 32, "optimizer": "adam", "epochs": 2, "batch": 6}
    expected |= {"seed": 0, "folds": None, "evolve": None, "learning_rate": 1e-4}
    assert settings.items() >= expected.items()
    assert len(settings) == 10 + 26  # an added key would differ from the saved settings, and prevent resuming

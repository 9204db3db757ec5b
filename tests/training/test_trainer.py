import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trtship.errors import DivergedError, TrainingError


def test_resumed_run_has_identical_weights_and_logs(tiny_trainer, step_counter, tmp_path):
    tiny_trainer("uninterrupted")
    with step_counter(interrupt_step=4), pytest.raises(KeyboardInterrupt):
        tiny_trainer("resumed", overwrite=True)
    assert not (tmp_path / "resumed").exists()
    for expected_step_count in (2, 0):
        with step_counter() as counter:
            tiny_trainer("resumed", overwrite=True)
        assert next(counter) == expected_step_count
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "uninterrupted").read_bytes()
    events = EventAccumulator(str(tmp_path / "resumed.run/fold1")).Reload()
    assert [event.step for event in events.Scalars("loss/class")] == [1, 2, 3, 4, 5, 6]
    assert [event.step for event in events.Scalars("validation/top-1")] == [3, 6]


def test_saved_state_has_keys_of_earlier_releases(tiny_trainer, step_counter, tmp_path):
    with step_counter(interrupt_step=2), pytest.raises(KeyboardInterrupt):
        tiny_trainer("model")
    state = torch.load(tmp_path / "model.run/fold1/state.pt")
    assert state.keys() == {"done", "model", "optimizer", "scaler"} and state["done"] == 2
    assert {group["peak"] for group in state["optimizer"]["param_groups"]} == {1e-4}


def test_fp16_sgd_converges_identically_with_and_without_loader_workers(tiny_trainer, tmp_path, monkeypatch):
    options = {"epochs": 12, "optimizer": "sgd", "hyperparameters": {"learning_rate": 0.05}}
    monkeypatch.setattr("trtship.training.trainer.select_autocast_dtype", lambda _: torch.float16)
    assert tiny_trainer("single_process", **options).scores == {"top-1": 100}
    monkeypatch.setattr("trtship.training.batches.get_loader_worker_count", lambda _: 2)
    tiny_trainer("multiprocess", **options)
    assert (tmp_path / "multiprocess").read_bytes() == (tmp_path / "single_process").read_bytes()


def test_divergence_raises_and_writes_no_checkpoint(tiny_trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("trtship.training.trainer.compute_learning_rate_factor", lambda *_: math.inf)
    with pytest.raises(DivergedError, match="--set learning_rate"):
        tiny_trainer()
    with pytest.raises(TrainingError, match="Every trial diverged"):
        tiny_trainer(evolve=2, overwrite=True)
    assert not (tmp_path / "model.safetensors").exists()

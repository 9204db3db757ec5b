import optuna
import pytest


def read_trials(run_directory):
    study = optuna.load_study(study_name=None, storage=f"sqlite:///{run_directory}/evolution.db")
    return [(trial.params, trial.value) for trial in study.trials]


def test_search_resumes_within_trial_and_extends_to_more_trials(tiny_trainer, step_counter, tmp_path):
    options = {"epochs": 1, "hyperparameters": {"flip": 0.25}}
    uninterrupted = tiny_trainer("uninterrupted", evolve=8, **options)
    with step_counter(interrupt_step=7), pytest.raises(KeyboardInterrupt):
        tiny_trainer("resumed", evolve=4, **options)
    with step_counter() as counter:
        resumed = tiny_trainer("resumed", evolve=8, **options)
    assert next(counter) == 8 * 3 - 7
    trials = read_trials(tmp_path / "resumed.run")
    assert trials == read_trials(tmp_path / "uninterrupted.run")
    assert len({str(parameters) for parameters, _ in trials}) == 8
    assert trials[0][0]["learning_rate"] == 1e-4 and resumed.hyperparameters["flip"] == 0.25
    assert resumed.scores == uninterrupted.scores == {"top-1": max(fitness for _, fitness in trials)}
    assert len(list(tmp_path.glob("resumed.run/*/model.safetensors"))) == 1
    tiny_trainer("retrained", epochs=1, hyperparameters=resumed.hyperparameters)
    assert (tmp_path / "retrained").read_bytes() == (tmp_path / "resumed").read_bytes()

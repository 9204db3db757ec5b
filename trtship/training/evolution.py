"""A resumable genetic search over the hyperparameters, with Optuna's NSGA-II sampler."""

import logging
import sqlite3
from dataclasses import replace
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState

from trtship.bundle import Task
from trtship.errors import DivergedError, TrainingError
from trtship.evaluation.tasks import get_metric_name
from trtship.training.hyperparameters import get_search_space
from trtship.training.splits import Fold
from trtship.training.trainer import MODEL_FILE, TrainingConfig, train_fold

log = logging.getLogger(__name__)

_POPULATION_SIZE = 6
_LEARNING_RATE_FACTOR = 4  # the search range is from the default divided by this to the default multiplied by it
_DIVERGED_FITNESS = -1


def search_hyperparameters(
    config: TrainingConfig, fold: Fold, run_directory: Path, trial_count: int, fixed_names: set[str]
) -> tuple[TrainingConfig, Path]:
    """Run `trial_count` trials, starting with `config` itself, and return the best one's config and directory.

    The hyperparameters in `fixed_names` are not searched. Raises TrainingError if every trial diverges.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    task = fold.training.task
    distributions = _create_distributions(config, task, fixed_names)
    # The path is not put in the URL, where characters such as "?" would be parsed as URL syntax.
    engine_options = {"creator": lambda: sqlite3.connect(run_directory / "evolution.db")}
    storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=engine_options)
    study = optuna.create_study(storage=storage, study_name="evolution", direction="maximize", load_if_exists=True)

    def create_trial_config(trial: FrozenTrial) -> TrainingConfig:
        return replace(config, hyperparameters=config.hyperparameters.with_overrides(trial.params, task))

    def get_trial_directory(trial: FrozenTrial) -> Path:
        return run_directory / f"trial{trial.number + 1}"

    while (completed_count := len(_list_trials(study, TrialState.COMPLETE))) < trial_count:
        trial = _resume_or_create_trial(study, distributions, config)
        log.info("Trial %d of %d", completed_count + 1, trial_count)
        try:
            fitness = train_fold(create_trial_config(trial), fold, get_trial_directory(trial))[get_metric_name(task)]
        except DivergedError as error:
            log.info("%s", error)
            fitness = _DIVERGED_FITNESS
        study.tell(trial.number, fitness)
        for completed_trial in _list_trials(study, TrialState.COMPLETE):
            if completed_trial.number != study.best_trial.number:
                (get_trial_directory(completed_trial) / MODEL_FILE).unlink(missing_ok=True)
    if study.best_value == _DIVERGED_FITNESS:
        raise TrainingError("Every trial diverged.", remedy="Lower the learning rate, as in: --set learning_rate=1e-5")
    return create_trial_config(study.best_trial), get_trial_directory(study.best_trial)


def _list_trials(study: optuna.Study, *states: TrialState) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=states)


def _create_distributions(config: TrainingConfig, task: Task, fixed_names: set[str]) -> dict[str, BaseDistribution]:
    distributions: dict[str, BaseDistribution] = {}
    for name, search_range in get_search_space(task).items():
        low, high = search_range.low, search_range.high
        if name == "learning_rate":
            low, high = (config.hyperparameters.learning_rate * _LEARNING_RATE_FACTOR**power for power in (-1, 1))
        if name not in fixed_names:
            distributions[name] = FloatDistribution(low, high, log=low > 0)
    return distributions


def _resume_or_create_trial(
    study: optuna.Study, distributions: dict[str, BaseDistribution], config: TrainingConfig
) -> FrozenTrial:
    """Return the interrupted trial if all of its parameters were sampled, and otherwise a new trial."""
    for trial in _list_trials(study, TrialState.RUNNING):
        if trial.params.keys() == distributions.keys():
            return trial
        study.tell(trial.number, state=TrialState.FAIL)
    if not _list_trials(study, TrialState.COMPLETE, TrialState.WAITING):
        study.enqueue_trial({name: getattr(config.hyperparameters, name) for name in distributions})
    # Optuna does not store a sampler's state, so with a constant seed a resumed search would repeat earlier trials.
    seed = (config.seed * 100_003 + len(_list_trials(study, TrialState.COMPLETE))) % 2**32
    study.sampler = optuna.samplers.NSGAIISampler(population_size=_POPULATION_SIZE, seed=seed)
    trial_number = study.ask(distributions).number
    return study.get_trials(deepcopy=False)[trial_number]

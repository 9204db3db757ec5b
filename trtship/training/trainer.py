"""The training loop for one model on one fold. An interrupted loop resumes from its last saved state."""

import json
import logging
import math
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from trtship.bundle.atomic import open_atomic, write_file
from trtship.errors import DivergedError, NonFiniteError
from trtship.evaluation.datasets import Dataset
from trtship.evaluation.scoring import SCORING_OPTIONS, compute_summary_metrics
from trtship.export.sources.trained_checkpoint import CheckpointMetadata, write_checkpoint
from trtship.export.tracing import extract_tensors
from trtship.models.architectures import get_architecture
from trtship.progress import track_iteration
from trtship.runtime.cpu import has_bfloat16, parallel_map
from trtship.runtime.imaging.decoding import preprocess_with_transform
from trtship.runtime.imaging.preprocessing import normalize_pixels
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import Result
from trtship.training.batches import TrainingBatch, TrainingBatchDataset
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.initial_weights import InitialWeights, load_weights
from trtship.training.options import Optimizer
from trtship.training.splits import Fold
from trtship.training.tasks import get_training_task

log = logging.getLogger(__name__)

ValidationScores = dict[str, float]

MODEL_FILE = "model.safetensors"
_STATE_FILE, _SCORES_FILE = "state.pt", "scores.json"
# Keys in `_STATE_FILE`. Renaming them would prevent resuming the runs of earlier releases.
_STEP_COUNT_KEY, _PEAK_LEARNING_RATE_KEY = "done", "peak"
_SAVE_INTERVAL_SECONDS = 30.0  # multiplied by the duration of a save in seconds, if that exceeds 1
_MAX_GRADIENT_NORM = 10.0


@dataclass(frozen=True)
class TrainingConfig:
    metadata: CheckpointMetadata
    hyperparameters: Hyperparameters
    optimizer: Optimizer
    epoch_count: int
    batch_size: int
    seed: int
    initial_weights: InitialWeights | None
    device: torch.device


def build_model(
    metadata: CheckpointMetadata, initial_weights: InitialWeights | None, seed: int
) -> tuple[nn.Module, Collection[str]]:
    """Return the initialized model, and the state dict keys that its pretrained weights, if any, did not provide.

    Raises ExportError if `initial_weights` do not match the architecture.
    """
    torch.manual_seed(seed)
    architecture = get_architecture(metadata.architecture)
    module = architecture.build(metadata.labels, metadata.preprocessing.width)  # training inputs are square
    if initial_weights is None:
        return module, ()
    weights, source = initial_weights.state_dict, initial_weights.source
    if initial_weights.matches_model(metadata):
        load_weights(module, weights, source)
        return module, ()
    return module, get_training_task(architecture.task).transfer_weights(module, weights, source)


def train_fold(config: TrainingConfig, fold: Fold, output_directory: Path) -> ValidationScores:
    """Write the last epoch's model to `output_directory`, and return its scores. A completed fold is not retrained.

    Raises DivergedError if the loss or an output is not finite.
    """
    scores_path = output_directory / _SCORES_FILE
    if not scores_path.exists():
        trainer = _FoldTrainer(config, fold, output_directory)
        scores = trainer.run_epochs()
        write_checkpoint(output_directory / MODEL_FILE, trainer.module, config.metadata)
        write_file(scores_path, json.dumps(scores).encode())
    (output_directory / _STATE_FILE).unlink(missing_ok=True)
    saved_scores: ValidationScores = json.loads(scores_path.read_text())
    return saved_scores


def select_autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return FP16 for a GPU, since Turing lacks bfloat16. A CPU uses bfloat16 if it has those instructions."""
    return torch.float16 if device.type == "cuda" else torch.bfloat16 if has_bfloat16() else None


def compute_learning_rate_factor(step: int, step_count: int, hyperparameters: Hyperparameters) -> float:
    """Return the fraction of the peak learning rate at `step`: a linear warmup times a cosine decay to `final_rate`."""
    final_rate = hyperparameters.final_rate
    decay = final_rate + (1 - final_rate) * (1 + math.cos(math.pi * step / step_count)) / 2
    return decay * min((step + 1) / (hyperparameters.warmup * step_count + 1), 1)


def _create_optimizer(module: nn.Module, new_keys: Collection[str], config: TrainingConfig) -> torch.optim.Optimizer:
    """Parameters in `new_keys` get a higher learning rate. Biases and normalization parameters get no weight decay."""
    hyperparameters, grouped_parameters = config.hyperparameters, dict[tuple[bool, bool], list[Tensor]]()
    for name, parameter in module.named_parameters():
        grouped_parameters.setdefault((name in new_keys, parameter.ndim > 1), []).append(parameter)
    groups = [
        {
            "params": parameters,
            _PEAK_LEARNING_RATE_KEY: hyperparameters.learning_rate * (hyperparameters.new_layer_boost if is_new else 1),
            "weight_decay": hyperparameters.weight_decay if has_weight_decay else 0,
        }
        for (is_new, has_weight_decay), parameters in grouped_parameters.items()
    ]
    if config.optimizer == Optimizer.SGD:
        return torch.optim.SGD(groups, momentum=hyperparameters.momentum, nesterov=hyperparameters.momentum > 0)
    return torch.optim.AdamW(groups, betas=(hyperparameters.momentum, 0.999), fused=True)


class _FoldTrainer:
    def __init__(self, config: TrainingConfig, fold: Fold, output_directory: Path) -> None:
        self._config, self._fold, self._output_directory = config, fold, output_directory
        input_spec, device = config.metadata.preprocessing, config.device
        self._training_task = get_training_task(fold.training.task)
        self.module, new_keys = build_model(config.metadata, config.initial_weights, config.seed)
        self._spec = self._training_task.create_model_spec(self.module, config.metadata.labels, input_spec)
        self.module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._batches = TrainingBatchDataset(
            fold.training, input_spec, config.hyperparameters, config.batch_size, config.seed
        )
        self._step_count = config.epoch_count * self._batches.steps_per_epoch
        self._autocast_dtype = select_autocast_dtype(device)
        self._optimizer = _create_optimizer(self.module, new_keys, config)
        self._scaler = torch.amp.GradScaler(device.type, init_scale=1024, enabled=self._autocast_dtype == torch.float16)
        self._components: dict[str, Any] = {"model": self.module, "optimizer": self._optimizer, "scaler": self._scaler}

    def run_epochs(self) -> ValidationScores:
        """Run the remaining steps, validating after each epoch, and return the last epoch's scores."""
        start_step = self._restore_state()
        steps, next_save_time = range(start_step, self._step_count), time.monotonic() + _SAVE_INTERVAL_SECONDS
        batches = track_iteration(self._batches.load_batches(steps, self._config.device), "Training", len(steps))
        epoch_losses: list[float] = []
        with SummaryWriter(self._output_directory, purge_step=start_step + 1) as summary_writer:
            for completed_count, batch in enumerate(batches, start=start_step + 1):
                losses = self._run_step(completed_count - 1, batch)
                epoch_losses.append(sum(losses.values()))
                scalars = {f"loss/{name}": value for name, value in losses.items()}
                if completed_count % self._batches.steps_per_epoch == 0:
                    scores = self._validate_model(use_fp32=completed_count == self._step_count)
                    scalars |= {f"validation/{name}": value for name, value in scores.items()}
                    self._log_epoch(completed_count // self._batches.steps_per_epoch, epoch_losses, scores)
                    epoch_losses.clear()
                for name, value in scalars.items():
                    summary_writer.add_scalar(name, value, completed_count)
                if completed_count < self._step_count and (now := time.monotonic()) >= next_save_time:
                    summary_writer.flush()
                    self._save_state(completed_count)
                    next_save_time = now + _SAVE_INTERVAL_SECONDS * max(time.monotonic() - now, 1)
        return scores

    def _log_epoch(self, epoch_number: int, losses: list[float], scores: ValidationScores) -> None:
        summary = ", ".join(f"{name} {value:.1f}" for name, value in scores.items())
        log.info("Epoch %d of %d: loss %.3f, %s", epoch_number, self._config.epoch_count, np.mean(losses), summary)

    def _run_step(self, step: int, batch: TrainingBatch) -> dict[str, float]:
        hyperparameters, (inputs, targets) = self._config.hyperparameters, batch
        learning_rate_factor = compute_learning_rate_factor(step, self._step_count, hyperparameters)
        for group in self._optimizer.param_groups:
            group["lr"] = group[_PEAK_LEARNING_RATE_KEY] * learning_rate_factor
        torch.manual_seed(self._config.seed * self._step_count + step)  # makes dropout reproducible after resuming
        outputs = self._run_forward(self.module.train(), inputs)
        losses = self._training_task.compute_losses(outputs, targets, self._spec, hyperparameters)
        loss_values = torch.stack(list(losses.values()))
        self._optimizer.zero_grad()
        self._scaler.scale(loss_values.sum()).backward()  # type: ignore[no-untyped-call]
        if not loss_values.isfinite().all():
            raise DivergedError(hyperparameters.learning_rate)
        self._scaler.unscale_(self._optimizer)
        nn.utils.clip_grad_norm_(self.module.parameters(), _MAX_GRADIENT_NORM)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        return dict(zip(losses, loss_values.tolist(), strict=True))

    def _run_forward(self, module: nn.Module, inputs: Tensor, *, use_fp32: bool = False) -> list[Tensor]:
        use_autocast = self._autocast_dtype is not None and not use_fp32
        with torch.autocast(self._config.device.type, self._autocast_dtype, enabled=use_autocast):
            return extract_tensors(module(inputs))

    def _validate_model(self, *, use_fp32: bool) -> ValidationScores:
        """Score with the runtime's preprocessing and postprocessing, so that an FP32 score equals the bundle's."""
        dataset = self._fold.validation
        try:
            return compute_summary_metrics(list(self._predict_dataset(dataset, use_fp32)), dataset)
        except NonFiniteError:
            raise DivergedError(self._config.hyperparameters.learning_rate) from None

    def _predict_dataset(self, dataset: Dataset, use_fp32: bool) -> Iterator[Result]:
        input_spec, batch_size = self._spec.preprocessing, self._config.batch_size
        preprocess, postprocess = partial(preprocess_with_transform, input_spec=input_spec), Postprocessor(self._spec)
        for start_index in range(0, len(dataset.images), batch_size):
            samples = list(parallel_map(preprocess, dataset.images[start_index : start_index + batch_size]))
            inputs = torch.from_numpy(normalize_pixels(np.stack([pixels for pixels, _ in samples]), input_spec))
            with torch.no_grad():
                tensors = self._run_forward(self.module.eval(), inputs.to(self._config.device), use_fp32=use_fp32)
            outputs = [tensor.cpu().numpy() for tensor in tensors]
            for index, (_, transform) in enumerate(samples):
                yield postprocess([output[index] for output in outputs], transform, SCORING_OPTIONS)

    def _save_state(self, completed_count: int) -> None:
        state = {name: component.state_dict() for name, component in self._components.items()}
        with open_atomic(self._output_directory / _STATE_FILE) as file:
            torch.save({_STEP_COUNT_KEY: completed_count, **state}, file)

    def _restore_state(self) -> int:
        """Load the saved state, if there is one, and return the number of completed steps."""
        for temporary_path in self._output_directory.glob(".*.partial"):  # left by a process killed during a save
            temporary_path.unlink()
        state_path = self._output_directory / _STATE_FILE
        if not state_path.exists():
            return 0
        state = torch.load(state_path, map_location="cpu", weights_only=True)
        for name, component in self._components.items():
            if state[name]:  # the scaler's state is empty if the run started on a CPU
                component.load_state_dict(state[name])
        completed_count = int(state[_STEP_COUNT_KEY])
        log.info("Resuming in epoch %d", completed_count // self._batches.steps_per_epoch + 1)
        return completed_count

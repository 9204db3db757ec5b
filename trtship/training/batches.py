"""Creates training batches. Each depends only on the seed and its step index, so a resumed run is bit-identical."""

import math
from collections.abc import Iterator
from functools import lru_cache

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from trtship.bundle import InputSpec
from trtship.errors import DatasetError, ImageError
from trtship.evaluation.datasets import Dataset
from trtship.runtime.cpu import get_usable_core_count
from trtship.runtime.imaging.preprocessing import normalize_pixels
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.tasks import get_training_task
from trtship.types import IndexArray

TrainingBatch = tuple[Tensor, Tensor]  # the network's input, and the target rows prefixed with their batch index

_MAX_WORKER_COUNT = 8


def get_loader_worker_count(device: torch.device) -> int:
    """Return the number of data loader processes. It is 0 on a CPU, where the network already uses every core."""
    return min(get_usable_core_count() - 1, _MAX_WORKER_COUNT) if device.type == "cuda" else 0


class TrainingBatchDataset(torch.utils.data.Dataset[TrainingBatch | DatasetError]):
    """The batches of all epochs, indexed by step."""

    def __init__(
        self, dataset: Dataset, input_spec: InputSpec, hyperparameters: Hyperparameters, batch_size: int, seed: int
    ) -> None:
        training_task = get_training_task(dataset.task)
        self._create_sample = training_task.create_sample_factory(dataset, input_spec, hyperparameters)
        self._image_count, self._input_spec, self._seed = len(dataset.images), input_spec, seed
        # Batches have nearly equal sizes of at least 2. A small final batch would distort the batch norm statistics,
        # and batch norm fails on a single image.
        self.steps_per_epoch = min(math.ceil(self._image_count / batch_size), self._image_count // 2)
        self._get_epoch_indices = lru_cache(1)(self._shuffle_indices)

    def _shuffle_indices(self, epoch_index: int) -> list[IndexArray]:
        permutation = np.random.default_rng([self._seed, epoch_index]).permutation(self._image_count)
        return np.array_split(permutation, self.steps_per_epoch)

    def __getitem__(self, step: int) -> TrainingBatch | DatasetError:
        """Errors are returned, because DataLoader replaces the message of a worker's exception with its traceback."""
        epoch_index, batch_index = divmod(step, self.steps_per_epoch)
        rng = np.random.default_rng([self._seed, epoch_index, 1 + batch_index])
        image_indices = self._get_epoch_indices(epoch_index)[batch_index].tolist()
        try:
            samples = [self._create_sample(image_index, rng) for image_index in image_indices]
        except ImageError as error:
            return DatasetError(
                f"An image was modified during training: {error}", remedy="Restore it, and run the same command again."
            )
        targets = np.concatenate([np.insert(rows, 0, index, axis=1) for index, (_, rows) in enumerate(samples)])
        inputs = normalize_pixels(np.stack([pixels for pixels, _ in samples]), self._input_spec)
        return torch.from_numpy(inputs), torch.from_numpy(targets).float()

    def load_batches(self, steps: range, device: torch.device) -> Iterator[TrainingBatch]:
        """Yield the batch of each of `steps` on `device`. Raises DatasetError if an image is no longer readable."""
        worker_count = get_loader_worker_count(device)
        for batch in DataLoader(
            self,
            batch_size=None,
            sampler=steps,
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            worker_init_fn=lambda _: cv2.setNumThreads(0),  # OpenCV's thread pool is not fork-safe
            multiprocessing_context="fork" if worker_count else None,
        ):
            if isinstance(batch, DatasetError):
                raise batch
            inputs, targets = (tensor.to(device, non_blocking=True) for tensor in batch)
            yield inputs.contiguous(memory_format=torch.channels_last), targets

"""The lifecycle of the served model: loading, warm-up, health checks, and hot swapping when the bundle changes."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trtship.bundle import Bundle
from trtship.bundle.manifest import MANIFEST_FILE
from trtship.errors import BackendError, BundleError, TrtshipError, summarize_exception
from trtship.runtime.loading import LoadConfig
from trtship.runtime.model import Model
from trtship.serving.http.metrics import ServerMetrics
from trtship.serving.tensors import ResultTensor, list_result_tensors

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class VersionedModel:
    model: Model
    version: str

    @cached_property
    def outputs(self) -> list[ResultTensor]:
        return list_result_tensors(self.model.description, is_cascade=self.model.choice.screen is not None)

    def get_info(self) -> dict[str, str]:
        """The labels of the `trtship_model_info` metric, which GET /model also returns."""
        execution_config = self.model.choice
        return {
            "version": self.version,
            "task": self.model.description.task,
            "backend": execution_config.backend,
            "precision": execution_config.precision,
            "device": execution_config.device,
        }

    def check_health(self) -> None:
        """Run inference on a synthetic image, and propagate any exception."""
        self.model.predict(np.arange(64 * 64 * 3).astype(np.uint8).reshape(64, 64, 3))


class ModelManager:
    """Owns the active model, and swaps it when its bundle changes on disk.

    `active` is reassigned only on the event loop, and `Model.close` completes the submitted images first. A swap
    therefore drops no request, provided that a handler has no `await` between reading `active` and submitting.
    """

    def __init__(self, load_config: LoadConfig, metrics: ServerMetrics) -> None:
        self._load_config, self._metrics = load_config, metrics
        self._attempted_stats: object = self._stat_bundle_files()  # the file stats at the last load attempt
        self._activate_model(_load_model(load_config.resolve_bundles()))
        self.is_ready = False
        self.rejection_reason: str | None = None  # set while the bundle on disk is rejected
        self.needs_health_check = False  # set when inference raises, and cleared by the next health check

    def request_reload(self) -> None:
        """Attempt a reload at the next poll, even if the bundle's files are unchanged."""
        self._attempted_stats = None

    async def monitor_model(self) -> None:
        """Warm up the model, then poll its bundle until cancelled. Raises BackendError if a health check fails."""
        await asyncio.to_thread(self.active.model.warm_up)
        self.is_ready, previous_stats = True, self._attempted_stats
        log.info("Ready.")
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            if self.needs_health_check:
                await self._check_health()
            stats = await asyncio.to_thread(self._stat_bundle_files)
            # Two consecutive polls must agree, so that a copy in progress is not loaded.
            if stats == previous_stats != self._attempted_stats:
                self._attempted_stats = stats
                await self._swap_model()
            previous_stats = stats

    async def _check_health(self) -> None:
        """A failure is fatal, because after a kernel fault every CUDA call fails until the process restarts."""
        self.needs_health_check = False
        try:
            await asyncio.to_thread(self.active.check_health)
        except Exception as error:
            raise BackendError(
                f"The model failed its health check ({summarize_exception(error)}).", remedy="Restart the server."
            ) from error

    async def _swap_model(self) -> None:
        previous = self.active
        try:
            replacement = await asyncio.to_thread(self._load_replacement)
        except Exception as error:
            self.rejection_reason = reason = (
                str(error) if isinstance(error, TrtshipError) else summarize_exception(error)
            )
            self._metrics.swap_counter.labels("rejected").inc()
            log.error("Rejected the new bundle, and still serving version %s. %s", previous.version, reason)
            return
        self.rejection_reason = None
        if replacement:
            self._activate_model(replacement)
            self._metrics.swap_counter.labels("swapped").inc()
            log.info("Swapped version %s for %s.", previous.version, replacement.version)
            await asyncio.to_thread(previous.model.close)

    def _activate_model(self, model: VersionedModel) -> None:
        self.active = model
        self._metrics.model_info.info(model.get_info())

    def _load_replacement(self) -> VersionedModel | None:
        """Load and warm up the bundle on disk. Returns None if its version is already active."""
        config, active_model = self._load_config.resolve_bundles(), self.active.model
        if config.version == self.active.version:
            return None
        if (task := Bundle.open(config.bundle).manifest.description.task) != active_model.description.task:
            raise BundleError(
                f"The new bundle's task is {task}, expected {active_model.description.task}.",
                remedy="Restart the server to change the task.",
            )
        if active_model.choice.gpu is not None:  # with device=auto, a bundle without an engine would run on the CPU
            config = replace(config, device=active_model.choice.device)
        return _load_model(config, warm_up=True)

    def _stat_bundle_files(self) -> list[tuple[int, int, int]]:
        """The inode, size and ctime of each manifest, graph and engine. Retargeting a symlink changes them too."""
        stats = []
        for directory in (Path(str(bundle)) for bundle in self._load_config.bundles):
            with suppress(OSError):
                model_paths = sorted([*directory.glob("*.onnx"), *directory.glob("engines/*.plan")])
                for path in (directory / MANIFEST_FILE, *model_paths):
                    stat = path.stat()
                    stats.append((stat.st_ino, stat.st_size, stat.st_ctime_ns))
        return stats


def _load_model(config: LoadConfig, *, warm_up: bool = False) -> VersionedModel:
    with ExitStack() as on_error:
        loaded = VersionedModel(on_error.enter_context(config.load()), config.version)
        loaded.check_health()
        if warm_up:
            loaded.model.warm_up()
        on_error.pop_all()
    return loaded

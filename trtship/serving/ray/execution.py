"""The Ray Data pipeline of `trtship predict --ray`. It requires a connected cluster."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import ray.data

from trtship.batch.discovery import DiscoveredInput
from trtship.batch.jsonl_writer import OutputRow, parse_error_kind
from trtship.errors import BackendError, TrtshipError
from trtship.runtime.loading import LoadConfig
from trtship.serving.ray.predictor import Predictor, share
from trtship.serving.ray.reading import create_dataset
from trtship.serving.ray.workers import plan_workers

log = logging.getLogger(__name__)

_BATCH_SIZE = 64


def run_pipeline(config: LoadConfig, inputs: Sequence[DiscoveredInput]) -> Iterator[OutputRow]:
    """Yield one row per image, in input order. Raises a worker's TrtshipError, or BackendError if Ray fails."""
    plan = plan_workers([node["Resources"] for node in ray.nodes() if node["Alive"]], config.device, config.backend)
    log.info("Ray runs %s.", plan)
    if not log.isEnabledFor(logging.DEBUG):
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    context.raise_original_map_exception = True
    # Two concurrent calls per actor keep its model busy while one batch drains.
    actor_pool = ray.data.ActorPoolStrategy(
        min_size=1,
        max_size=plan.worker_count,
        initial_size=plan.worker_count,
        max_concurrent_calls_per_actor=2,
        enable_true_multi_threading=True,
    )
    worker_config = replace(config.resolve_bundles(share), device="cuda" if plan.gpus_per_worker else "cpu")
    dataset = create_dataset(inputs).map_batches(
        Predictor,
        fn_constructor_kwargs=worker_config.to_kwargs(),
        batch_size=_BATCH_SIZE,
        compute=actor_pool,
        num_cpus=plan.cores_per_worker,
        num_gpus=plan.gpus_per_worker,
    )
    try:
        for batch in dataset.iter_batches(batch_size=None):
            for identity, line in zip(batch["identity"], batch["line"], strict=True):
                yield identity, line, parse_error_kind(line)
    except Exception as error:
        if isinstance(cause := getattr(error, "cause", None), TrtshipError):
            raise cause from error
        last_line = str(error).strip().rpartition("\n")[2][:400].rstrip(".")
        raise BackendError(
            f"The Ray job failed: {last_line}.",
            remedy="Install this version of trtship and a backend on every node. Pass --verbose for Ray's log.",
        ) from error

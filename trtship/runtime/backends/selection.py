"""Selecting a backend, a precision and a device."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from trtship.bundle import Bundle, Precision
from trtship.errors import OptionError, UnavailableError, parse_choice
from trtship.runtime.backends.devices import DeviceKind, Devices, parse_device
from trtship.runtime.backends.execution_config import Backend, ExecutionConfig
from trtship.runtime.backends.registry import BACKENDS
from trtship.runtime.backends.speed import check_int8_speed
from trtship.runtime.cuda.driver import get_gpu_count, is_driver_installed
from trtship.runtime.pipelines.interface import Pipeline
from trtship.runtime.pipelines.replicas import Replicas

log = logging.getLogger(__name__)


def open_backend(
    bundle: Bundle, precision: str, backend: str, device: Devices, *, exact: bool
) -> tuple[Pipeline, ExecutionConfig]:
    """Open the first of `list_candidates` that can run on this machine.

    Only UnavailableError skips a candidate. The BundleError of a corrupt file always propagates.
    """
    # For each distinct message, the first candidate that failed with it. The errors are copies without a traceback.
    skipped: dict[str, tuple[ExecutionConfig, UnavailableError]] = {}
    for candidate in list_candidates(bundle, precision, parse_choice(Backend, backend), device):
        config = replace(candidate, exact=exact)
        try:
            if precision == "auto" and config.precision == Precision.INT8:
                for gpu in (config.gpu, *config.additional_gpus):
                    check_int8_speed(bundle, config.backend, gpu)
            pipeline = _open_pipeline(bundle, config)
        except UnavailableError as error:
            skipped.setdefault(str(error), (config, UnavailableError(error.reason, error.remedy)))
            continue
        config = replace(config, passed_over=tuple(f"{failed}: {error}" for failed, error in skipped.values()))
        # A fallback to the CPU is logged as a warning only on a machine that has an NVIDIA driver.
        fell_back_to_cpu = config.gpu is None and any(failed.gpu is not None for failed, _ in skipped.values())
        level = logging.WARNING if fell_back_to_cpu and is_driver_installed() else logging.DEBUG
        for reason in config.passed_over:
            log.log(level, "Skipped %s", reason)
        return pipeline, config
    if not skipped:
        raise OptionError(f"backend={backend} does not support device={device}.", remedy="Set either of them to auto.")
    if len(skipped) == 1:
        ((_, only_error),) = skipped.values()
        raise only_error
    reasons = "".join(f"\n  {failed}: {error}" for failed, error in skipped.values())
    raise UnavailableError(
        f"No backend can run {bundle.path} with backend={backend}, precision={precision} and device={device}:{reasons}"
    )


def list_candidates(bundle: Bundle, precision: str, backend: Backend, device: Devices) -> Iterator[ExecutionConfig]:
    """The configurations that match the arguments, fastest first. It does not check that they can run here.

    Several GPUs share one backend and precision, so that a result does not depend on which GPU computed it. Raises
    UnavailableError if the bundle has no model for `precision`.
    """
    request = parse_device(device)
    requested_gpus = list(range(get_gpu_count()) if request.kind == DeviceKind.CUDA_ALL else request.gpus)
    requested_precision = None if precision == "auto" else parse_choice(Precision, precision)
    bundle.manifest.check_not_omitted(requested_precision)
    if requested_precision == Precision.INT8 and Precision.INT8 not in bundle.manifest.precisions:
        raise UnavailableError(
            f"{bundle.path} has no INT8 model.", remedy=f"Run: {bundle.format_command('calibrate', 'IMAGES')}"
        )
    for name, on_gpu in BACKENDS:
        matches_device = request.kind == DeviceKind.AUTO or on_gpu == bool(requested_gpus)
        if backend not in (Backend.AUTO, name) or not matches_device:
            continue
        gpus = requested_gpus if on_gpu else []
        allowed_precisions = bundle.manifest.get_allowed_precisions(name, on_gpu=on_gpu)
        for candidate_precision in [requested_precision] if requested_precision else allowed_precisions:
            yield ExecutionConfig(name, candidate_precision, next(iter(gpus), None), additional_gpus=tuple(gpus[1:]))


def _open_pipeline(bundle: Bundle, config: ExecutionConfig) -> Pipeline:
    open_pipeline = BACKENDS[config.backend, config.gpu is not None]
    if not config.additional_gpus:
        return open_pipeline(bundle, config)
    with ExitStack() as on_error:
        pipelines = []
        for gpu in (config.gpu, *config.additional_gpus):
            pipelines.append(open_pipeline(bundle, replace(config, gpu=gpu, additional_gpus=())))
            on_error.callback(pipelines[-1].close)
        on_error.pop_all()
    return Replicas(pipelines)

"""Adding engines to a bundle: choosing the source graph, and verifying and timing each engine on a local GPU."""

import logging
from collections.abc import Sequence

from trtship.bundle import Bundle, BundleWriter, Engine, EngineGraph, Precision, get_model_filename, update_bundle
from trtship.bundle.manifest import Verification
from trtship.engines.compiler import compile_engine
from trtship.engines.targets import DEFAULT_MAX_BATCH, BuildConfig, resolve_build_config
from trtship.errors import BackendError, BuildError, IncompleteBuildError, parse_choice
from trtship.progress import track_step
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.speed import record_timings
from trtship.runtime.backends.tensorrt import NO_INT8_KERNELS, create_pipeline, format_int8_remedy, lacks_int8_kernels
from trtship.runtime.backends.tensorrt_library import RTX, TURING, load_library
from trtship.runtime.backends.verification import verify_engine
from trtship.types import StrPath

log = logging.getLogger(__name__)


def build(
    bundle: StrPath,
    *,
    precision: str | None = None,
    target: str | None = None,
    max_batch: int = DEFAULT_MAX_BATCH,
    float32_io: bool = False,
    force: bool = False,
) -> None:
    """Add TensorRT engines to a bundle. Engines for this machine's GPU are also verified and timed.

    Args:
        bundle: The bundle's directory.
        precision: "fp32", "fp16" or "int8". The default builds FP16, or FP32 if the bundle omits FP16, and
            INT8 if the bundle has an INT8 model.
        target: A GPU name such as "rtx2080ti", or a compute capability such as "sm75". The default is GPU 0.
        max_batch: The maximum batch size, from 1 to 256.
        float32_io: Give the engines the documented float32 inputs and outputs, as Triton and trtexec expect.
        force: Rebuild engines that are up to date.

    Raises:
        OptionError: An argument is invalid.
        BundleError: The bundle is missing or corrupt.
        BuildError: There is no GPU or library to build with, or the bundle has no model of `precision`.
        IncompleteBuildError: An engine failed to build or to verify. The other engines were written.
    """
    requested = None if precision is None else parse_choice(Precision, precision)
    with update_bundle(bundle) as writer:
        config = resolve_build_config(target, max_batch, float32_io=float32_io)
        failures = build_engines(writer, config, requested, force=force)
    raise_failures(failures, writer)


def raise_failures(failures: Sequence[str], bundle: Bundle) -> None:
    """Raise IncompleteBuildError if `build_engines` returned any messages."""
    if failures:
        raise IncompleteBuildError("\n".join([*failures, f"All other files were written to {bundle.path}."]))


def build_engines(
    writer: BundleWriter, config: BuildConfig, requested: Precision | None = None, *, force: bool = False
) -> list[str]:
    """Build the `requested` precision, or else the default ones. Returns a message for each engine that failed."""
    available_precisions, failures = writer.manifest.precisions, []
    writer.manifest.check_not_omitted(requested)
    if requested == Precision.INT8 and requested not in available_precisions:
        raise BuildError(
            f"{writer.path} has no INT8 model.", remedy=f"Run: {writer.format_command('calibrate', 'IMAGES')}"
        )
    skipped_precision = Precision.FP32 if Precision.FP16 in available_precisions else None
    default_precisions = [precision for precision in available_precisions if precision != skipped_precision]
    for precision in [requested] if requested else default_precisions:
        engine = Engine(precision, config.library, load_library(config.library).version, config.sm, config.max_batch)
        if lacks_int8_kernels(engine):
            if requested:
                raise BuildError(NO_INT8_KERNELS, remedy=format_int8_remedy(writer))
            log.warning("No int8 engine was built. %s %s", NO_INT8_KERNELS, format_int8_remedy(writer))
        elif failure := _update_engine(writer, engine, config, force):
            failures.append(failure)
    if config.local:
        record_timings(writer, Backend.TENSORRT, gpu=0)
    return failures


def list_source_graphs(bundle: Bundle, precision: Precision, config: BuildConfig) -> list[str]:
    """The graphs to build from, fastest first. Each is the fallback for the one before."""
    is_rtx_turing = (config.library, config.sm) == (RTX, TURING)
    gemm_free_name = get_model_filename(precision, EngineGraph.NO_FP32_GEMM)
    if is_rtx_turing and gemm_free_name in bundle.manifest.files:
        return [gemm_free_name]  # every other graph has an FP32 GEMM, and would fail
    variants = [EngineGraph.TURING] * is_rtx_turing + [EngineGraph.DEFAULT]
    names = [get_model_filename(precision, variant) for variant in ([] if config.float32_io else variants)]
    names += [get_model_filename(precision), get_model_filename(precision, EngineGraph.FP32_SCALES)]
    return [name for name in dict.fromkeys(names) if name in bundle.manifest.files]


def _update_engine(writer: BundleWriter, engine: Engine, config: BuildConfig, force: bool) -> str | None:
    """Build or reuse `engine`. Returns None, or the first error message if every source graph failed."""
    sources, files, errors = list_source_graphs(writer, engine.precision, config), writer.manifest.files, list[str]()
    is_current = engine in writer.manifest.engines and files[engine.file].made_from == files[sources[0]].sha256
    reuse = is_current and not force and not writer.get_integrity_error(engine.file)
    for source in sources:
        if errors:
            log.warning("%s\nTrying %s instead.", errors[-1], source)
        try:
            plan = writer.read(engine.file) if reuse and not errors else _compile_plan(writer, engine, source)
            verification = _verify_plan(writer, engine, plan, source) if config.local else None
        except (BuildError, BackendError) as error:
            errors.append(str(error))
            continue
        if reuse and not errors:
            log.info("%s is up to date", engine.file)
        else:
            writer.add_file(engine.file, plan, made_from=source, engine=engine)
            writer.update_record(engine.file, bindings=writer.manifest.get_bindings(source))
            log.info("Built %s with %s %s", engine.file, engine.library, engine.version)
        if verification:
            writer.update_record(engine.file, verification=verification)
            log.info("%s matches the reference outputs (relative error %.1e)", engine.file, verification.error)
        return None
    return errors[0]


def _compile_plan(writer: BundleWriter, engine: Engine, source: str) -> bytes:
    with track_step(f"Building the {engine.precision} engine") as update:
        return compile_engine(writer.read(source), source, writer.manifest.get_bindings(source), engine, update)


def _verify_plan(writer: BundleWriter, engine: Engine, plan: bytes, source: str) -> Verification | None:
    with track_step(f"Verifying the {engine.precision} engine"):
        pipeline = create_pipeline(writer, engine, plan, writer.manifest.get_bindings(source), gpu=0)
        try:
            return verify_engine(pipeline, writer, engine, gpu=0)
        finally:
            pipeline.close()

"""Writing a bundle to a Triton model repository."""

import logging
from contextlib import ExitStack
from pathlib import Path

import msgspec

from trtship.bundle import Bundle, EngineBindings, Precision, get_model_filename
from trtship.bundle.atomic import create_staging_directory, lock_directory, replace_directory, write_file
from trtship.errors import OptionError, UnavailableError, parse_choice
from trtship.runtime.backends.devices import DeviceKind, parse_device
from trtship.runtime.backends.execution_config import Backend
from trtship.runtime.backends.onnxruntime import GPU_MAX_BATCH
from trtship.runtime.backends.selection import list_candidates
from trtship.runtime.backends.speed import get_recorded_default
from trtship.runtime.backends.tensorrt_library import RTX
from trtship.runtime.loading import LoadConfig
from trtship.serving.triton.configs import (
    STEP_CONFIG_FILE,
    NetworkModelConfig,
    StepConfig,
    build_model_configs,
    format_pbtxt,
)

log = logging.getLogger(__name__)

_MODEL_CONFIG_FILE = "config.pbtxt"
# Every release starts config.pbtxt with this prefix, which identifies the models that may be overwritten.
_MARKER_PREFIX = "# Written by `trtship triton`"
_MARKER_LINE = f"{_MARKER_PREFIX}, which overwrites this directory when it is run again."
_PYTHON_INSTANCE_COUNT = 4  # per Python model. Each instance is a process that handles one image at a time.
_MODEL_PY_TEMPLATE = "from trtship.serving.triton.steps import {} as TritonPythonModel  # noqa: F401\n"


def write_repository(config: LoadConfig, model_name: str, repository_path: Path) -> None:
    """Write the ensemble `model_name` and its three steps. All four are staged before any is replaced.

    Raises OptionError if one of the four directories exists and was not written by trtship.
    """
    bundle = Bundle.open(config.bundle)
    spec, network = bundle.manifest.description, select_network(bundle, config)
    step_config = msgspec.json.encode(StepConfig(spec, config.options, config.exact, network.max_batch))
    model_files = {
        f"{model_name}_{class_name.lower()}": {
            "model.py": _MODEL_PY_TEMPLATE.format(class_name).encode(),
            STEP_CONFIG_FILE: step_config,
        }
        for class_name in ("Preprocess", "Postprocess")
    }
    model_files[f"{model_name}_network"] = {filename: bundle.read(source) for filename, source in network.files.items()}
    model_files[model_name] = {".keep": b""}  # Triton requires a version directory, and git and S3 drop an empty one
    model_configs = build_model_configs(model_name, spec, network, _PYTHON_INSTANCE_COUNT)
    for name in model_configs:
        _check_overwritable(repository_path / name)
    with ExitStack() as stack:
        staging_directories = {
            name: stack.enter_context(create_staging_directory(repository_path / name)) for name in model_configs
        }
        for name, directory in staging_directories.items():
            lines = [_MARKER_LINE, *format_pbtxt(model_configs[name]), ""]
            write_file(directory / _MODEL_CONFIG_FILE, "\n".join(lines).encode())
            for filename, content in model_files[name].items():
                write_file(directory / "1" / filename, content)
        with lock_directory(repository_path):
            for name, directory in staging_directories.items():
                replace_directory(directory, repository_path / name)
    log.info("Wrote ensemble %s to %s, with %s %s.", model_name, repository_path, network.backend, network.precision)


def _check_overwritable(model_directory: Path) -> None:
    config_path = model_directory / _MODEL_CONFIG_FILE
    has_marker = config_path.is_file() and config_path.read_bytes().startswith(_MARKER_PREFIX.encode())
    if model_directory.exists() and not has_marker:
        raise OptionError(
            f"Cannot overwrite {model_directory}, which was not written by trtship.", remedy="Pass another --name."
        )


def select_network(bundle: Bundle, config: LoadConfig) -> NetworkModelConfig:
    """Return the first of the runtime's candidates that Triton can run. No local GPU is required.

    Raises OptionError for OpenVINO, and UnavailableError if there is no such candidate.
    """
    backend, device = parse_choice(Backend, config.backend), parse_device(config.device)
    if backend == Backend.OPENVINO:
        raise OptionError(
            "--backend must be auto, tensorrt or onnxruntime for a Triton ensemble, got openvino.",
            remedy="For OpenVINO, use: trtship serve",
        )
    is_auto_device, is_auto_precision = device.kind == DeviceKind.AUTO, config.precision == "auto"
    gpus = () if is_auto_device else device.gpus
    # `list_candidates` would query the local driver for cuda:all, but the GPUs that matter are the Triton host's.
    candidate_device = DeviceKind.CUDA if device.kind == DeviceKind.CUDA_ALL else config.device
    for candidate in list_candidates(bundle, config.precision, backend, candidate_device):
        precision = candidate.precision
        if candidate.backend == Backend.TENSORRT:
            # The Triton host cannot be timed from here, so the manifest's timings decide whether INT8 is faster.
            needs_speed_check = is_auto_precision and precision == Precision.INT8
            if needs_speed_check and get_recorded_default(bundle.manifest, Backend.TENSORRT) != Precision.INT8:
                continue
            if network := _configure_tensorrt(bundle, precision, gpus):
                return network
        elif candidate.backend == Backend.ONNXRUNTIME and precision != Precision.INT8:
            # FP16 requires a GPU, and a fully automatic selection must also load on a Triton host without one.
            if precision == Precision.FP16 and (candidate.gpu is None or (is_auto_device and is_auto_precision)):
                continue
            instance_kind = "KIND_CPU" if candidate.gpu is None else "KIND_GPU"
            return NetworkModelConfig(
                Backend.ONNXRUNTIME,
                precision,
                max_batch=GPU_MAX_BATCH,
                files={"model.onnx": get_model_filename(precision)},
                instance_kind=None if is_auto_device and precision == Precision.FP32 else instance_kind,
                gpus=gpus,
            )
    is_int8 = config.precision.lower() == Precision.INT8
    if is_int8 or backend == Backend.TENSORRT:
        raise UnavailableError(
            f"In Triton, {'--precision int8' if is_int8 else '--backend tensorrt'} requires a GPU and an engine built "
            "with Triton's TensorRT version. TensorRT-RTX engines are not supported.",
            remedy=f"In the Triton container, run: {bundle.format_command('build')}",
        )
    raise UnavailableError(
        "--precision fp16 requires a GPU, because a CPU computes the FP16 graph in FP32.",
        remedy="Pass --precision fp32 or --device cuda.",
    )


def _configure_tensorrt(bundle: Bundle, precision: Precision, gpus: tuple[int, ...]) -> NetworkModelConfig | None:
    """Use every TensorRT engine of `precision`, keyed by compute capability. Returns None if the bundle has none."""
    engines = [engine for engine in bundle.manifest.engines if engine.precision == precision and engine.library != RTX]
    if not engines:
        return None
    float32_bindings = EngineBindings.from_model_spec(bundle.manifest.description)
    for engine in engines:
        if bundle.manifest.get_bindings(engine.file) != float32_bindings:
            raise UnavailableError(
                f"{engine.file} has trtship's optimized I/O layout, but a Triton ensemble requires float32 I/O.",
                remedy=f"On the target GPU, run: {bundle.format_command('build', '--float32-io')}",
            )
    versions = sorted({engine.version for engine in engines})
    log.info("The engines require a Triton release with TensorRT %s.", " or ".join(versions))
    engines_by_filename = {"model.plan": engines[0]} | {f"sm{engine.sm}.plan": engine for engine in engines[1:]}
    return NetworkModelConfig(
        Backend.TENSORRT,
        precision,
        max_batch=min(engine.max_batch for engine in engines),
        files={filename: engine.file for filename, engine in engines_by_filename.items()},
        instance_kind="KIND_GPU",
        gpus=gpus,
        filenames_by_compute_capability={
            f"{engine.sm // 10}.{engine.sm % 10}": filename for filename, engine in engines_by_filename.items()
        },
    )

"""The `serve` and `triton` commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

from trtship.cli import options
from trtship.cli.options import PREDICT_DEFAULTS
from trtship.runtime import Screen
from trtship.runtime.loading import LoadConfig
from trtship.runtime.results import PredictOptions
from trtship.serving.settings import TOKEN_VARIABLE, ListenConfig, ServerLimits, read_token, resolve_model_name

ModelNameOption = Annotated[str | None, Option(help="The model name in URLs. Default: the bundle's name.")]


def serve_bundle(
    bundle: options.BundleArgument,
    port: Annotated[int, Option(min=0, max=65535, help="The TCP port. 0 selects a free port.")] = ListenConfig.port,
    host: Annotated[
        str, Option(help="The address to listen on. A non-loopback address requires a bearer token.")
    ] = ListenConfig.host,
    token_file: Annotated[
        Path | None, Option(help=f"A file that contains the bearer token. Default: ${TOKEN_VARIABLE}.")
    ] = None,
    tls_cert: Annotated[Path | None, Option(help="A PEM certificate, which enables HTTPS.")] = None,
    tls_key: Annotated[Path | None, Option(help="The private key, if the --tls-cert file does not contain it.")] = None,
    max_body: Annotated[
        int, Option(metavar="MIB", help="The maximum request body size in MiB.")
    ] = ServerLimits.max_body_mib,
    max_queue: Annotated[
        int, Option(help="The maximum number of queued images. Further requests receive HTTP 503.")
    ] = ServerLimits.max_queued_images,
    name: ModelNameOption = None,
    precision: options.PrecisionOption = "auto",
    backend: options.BackendOption = "auto",
    device: options.DeviceListOption = "auto",
    confidence: options.ConfidenceOption = PREDICT_DEFAULTS.confidence,
    iou: options.IouOption = PREDICT_DEFAULTS.iou,
    max_detections: options.MaxDetectionsOption = PREDICT_DEFAULTS.max_detections,
    multi_label: options.MultiLabelOption = False,
    top_k: options.TopKOption = PREDICT_DEFAULTS.top_k,
    screen: options.ScreenOption = None,
    screen_label: options.ScreenLabelOption = None,
    screen_threshold: options.ScreenThresholdOption = Screen.threshold,
    exact: options.ExactOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Serve a bundle over HTTP.

    The server reloads the bundle when it is replaced on disk.
    """
    from trtship.serving.http.server import run_server

    predict_options = PredictOptions(confidence, iou, max_detections, multi_label, top_k)
    cascade_screen = options.create_screen(screen, screen_label, screen_threshold)
    listen_config = ListenConfig(host, port, read_token(token_file), tls_cert, tls_key)
    load_config = LoadConfig(bundle, cascade_screen, precision, backend, device, exact, predict_options)
    run_server(load_config, resolve_model_name(bundle, name), listen_config, ServerLimits(max_body, max_queue))


def write_triton_repository(
    bundle: options.BundleArgument,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="REPOSITORY", help="The model repository. Its other models are preserved."),
    ],
    name: ModelNameOption = None,
    precision: options.PrecisionOption = "auto",
    backend: Annotated[str, Option(help="The backend: auto, tensorrt or onnxruntime.")] = "auto",
    device: Annotated[str, Option(help="The device: auto (selected by Triton), cpu, cuda:N or cuda:all.")] = "auto",
    confidence: options.ConfidenceOption = PREDICT_DEFAULTS.confidence,
    iou: options.IouOption = PREDICT_DEFAULTS.iou,
    max_detections: options.MaxDetectionsOption = PREDICT_DEFAULTS.max_detections,
    multi_label: options.MultiLabelOption = False,
    top_k: options.TopKOption = PREDICT_DEFAULTS.top_k,
    exact: options.ExactOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Write a Triton Inference Server model repository.

    Its ensemble takes encoded images, and runs preprocessing, the network and post-processing.
    """
    from trtship.serving.triton.repository import write_repository

    predict_options = PredictOptions(confidence, iou, max_detections, multi_label, top_k)
    config = LoadConfig(bundle, None, precision, backend, device, exact, predict_options)
    write_repository(config, resolve_model_name(bundle, name), output)

"""The `convert`, `export`, `calibrate` and `build` commands."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trtship.bundle import Precision, Resize, Task
from trtship.bundle.heads.detection import BoxFormat
from trtship.bundle.input_spec import ChannelOrder, PadAlign
from trtship.calibration.options import DEFAULT_IMAGE_COUNT, Method
from trtship.cli import options
from trtship.cli.commands.inspection import show_bundle_on_exit
from trtship.engines.targets import DEFAULT_MAX_BATCH
from trtship.errors import OptionError
from trtship.export.options import ExportOptions, Normalization

ModelArgument = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A checkpoint from train, a YOLO .pt, an .onnx, a .pt2, timm/NAME, torchvision/NAME or file.py:factory.",
    ),
]
OutputOption = Annotated[str, Option("--output", "-o", metavar="BUNDLE", help="The bundle directory to write.")]
WeightsOption = Annotated[Path | None, Option(help="A checkpoint to load into the architecture MODEL.")]
SizeOption = Annotated[
    str | None, Option(metavar="N|HxW", help="The input size in pixels, such as 384x640. Default: from the model.")
]
TaskOption = Annotated[
    Task | None, Option(case_sensitive=False, help="The model's task. Default: inferred from the model.")
]
LabelsOption = Annotated[
    Path | None, Option(help="The class names: a text file with one per line, or a JSON or YAML list or index mapping.")
]
ResizeOption = Annotated[
    Resize | None, Option(case_sensitive=False, help="The resize mode that the model was trained with.")
]
NormalizationOption = Annotated[
    Normalization | None,
    Option(
        case_sensitive=False,
        help="The input range that the model was trained with: ImageNet's mean and std, 0 to 1 (unit), -1 to 1 "
        "(symmetric) or 0 to 255 (none). Default: from the model, or measured on --data.",
    ),
]
MeanOption = Annotated[
    str | None,
    Option(
        metavar="R G B",
        help="The normalization mean, for pixel values from 0 to 1: one value, or three in "
        "the order of --channel-order.",
    ),
]
StdOption = Annotated[
    str | None,
    Option(metavar="R G B", help="The normalization standard deviation, in the same form as --mean."),
]
ChannelOrderOption = Annotated[
    ChannelOrder | None, Option(case_sensitive=False, help="The channel order that the model was trained with.")
]
PadValueOption = Annotated[int | None, Option(help="The value of letterbox padding, from 0 to 255. Default: 114.")]
PadAlignOption = Annotated[
    PadAlign | None, Option(case_sensitive=False, help="The position of the image in the letterbox. Default: center.")
]
BoxFormatOption = Annotated[
    str | None,
    Option(metavar="FORMAT", help=f"The encoding of a detector's boxes: {', '.join(BoxFormat)}. Default: inferred."),
]
TrustCodeOption = Annotated[bool, Option("--trust-code", help="Allow loading a model file that can execute code.")]
BoxesLastOption = Annotated[
    bool | None,
    Option(
        "--boxes-last/--boxes-first",
        help="Whether a detector's output is (batch, values, boxes) or (batch, boxes, values).",
    ),
]
CountOption = Annotated[int, Option(help="The maximum number of calibration images.")]
SeedOption = Annotated[int, Option(help="The random seed for sampling the calibration images.")]
MethodOption = Annotated[Method, Option(case_sensitive=False, help="The calibration method for activation ranges.")]
TargetOption = Annotated[
    str | None, Option(help="The GPU to build engines for, such as rtx2080ti or sm75. Default: this machine's GPU.")
]
MaxBatchOption = Annotated[int, Option(help="The engines' maximum batch size.")]


def join_channel_values(arguments: Sequence[str]) -> list[str]:
    """Rewrite `--mean R G B` and `--std R G B` as one argument each, because Typer has no variadic options."""
    joined: list[str] = []
    for argument in arguments:
        option = re.fullmatch(r"--(?:mean|std)(=[^,]*(?:,[^,]*)?)?", joined[-1]) if joined else None
        if option and re.fullmatch(r"-?[\d.]+(e-?\d+)?", argument):
            joined[-1] += f",{argument}" if option[1] else f"={argument}"
        else:
            joined.append(argument)
    return joined


def _parse_channel_values(option_name: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(value) for value in text.replace(",", " ").split()]
    except ValueError:
        raise OptionError(
            f"--{option_name} must be one number or three, got {text!r}.",
            remedy=f"Pass decimal values, as in --{option_name} 0.5 0.5 0.5.",
        ) from None


def _collect_export_options(parameters: Mapping[str, Any]) -> ExportOptions:
    """Select the fields of `ExportOptions` from a command's parameters."""
    values = {field.name: parameters[field.name] for field in fields(ExportOptions)}
    for name in ("mean", "std"):
        values[name] = _parse_channel_values(name, values[name])
    return ExportOptions(**values)


def convert_model(
    model: ModelArgument,
    output: OutputOption,
    calibration: Annotated[
        Path | None, Option(metavar="IMAGES", help="A directory of representative images for INT8 calibration.")
    ] = None,
    data: options.DatasetOption = None,
    max_drop: options.MaxDropOption = None,
    confidence: options.CheckConfidenceOption = None,
    target: TargetOption = None,
    weights: WeightsOption = None,
    size: SizeOption = None,
    task: TaskOption = None,
    labels: LabelsOption = None,
    resize: ResizeOption = None,
    normalization: NormalizationOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    channel_order: ChannelOrderOption = None,
    pad_value: PadValueOption = None,
    pad_align: PadAlignOption = None,
    box_format: BoxFormatOption = None,
    boxes_last: BoxesLastOption = None,
    trust_code: TrustCodeOption = False,
    count: CountOption = DEFAULT_IMAGE_COUNT,
    seed: SeedOption = 0,
    method: MethodOption = Method.AUTO,
    max_batch: MaxBatchOption = DEFAULT_MAX_BATCH,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Run export, calibrate, build and check in one command."""
    export_options = _collect_export_options(locals())
    from trtship.conversion import convert

    with show_bundle_on_exit(output, as_json):
        convert(
            model,
            output,
            calibration=calibration,
            data=data,
            max_drop=max_drop,
            confidence=confidence,
            count=count,
            seed=seed,
            method=method,
            target=target,
            max_batch=max_batch,
            **vars(export_options),
        )


def export_model(
    model: ModelArgument,
    output: OutputOption,
    weights: WeightsOption = None,
    size: SizeOption = None,
    task: TaskOption = None,
    labels: LabelsOption = None,
    resize: ResizeOption = None,
    normalization: NormalizationOption = None,
    mean: MeanOption = None,
    std: StdOption = None,
    channel_order: ChannelOrderOption = None,
    pad_value: PadValueOption = None,
    pad_align: PadAlignOption = None,
    box_format: BoxFormatOption = None,
    boxes_last: BoxesLastOption = None,
    trust_code: TrustCodeOption = False,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Export a model to a bundle of FP32 and FP16 ONNX graphs.

    Each graph's outputs are checked against the source model's.
    """
    export_options = _collect_export_options(locals())
    from trtship.export.exporter import export

    with show_bundle_on_exit(output, as_json):
        export(model, output, export_options)


def calibrate_bundle(
    bundle: options.BundleArgument,
    images: Annotated[Path, Argument(metavar="IMAGES", help="A directory of representative images.")],
    data: options.DatasetOption = None,
    max_drop: options.MaxDropOption = None,
    confidence: options.CheckConfidenceOption = None,
    count: CountOption = DEFAULT_IMAGE_COUNT,
    seed: SeedOption = 0,
    method: MethodOption = Method.AUTO,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Add INT8 graphs to a bundle, within an accuracy budget."""
    from trtship.calibration.workflow import calibrate

    with show_bundle_on_exit(bundle, as_json):
        calibrate(
            bundle, images, data=data, count=count, seed=seed, method=method, max_drop=max_drop, confidence=confidence
        )


def build_engines(
    bundle: options.BundleArgument,
    precision: Annotated[
        Precision | None,
        Option(case_sensitive=False, help="The precision to build. Default: fp16, and int8 if it is calibrated."),
    ] = None,
    target: TargetOption = None,
    max_batch: MaxBatchOption = DEFAULT_MAX_BATCH,
    float32_io: Annotated[
        bool, Option("--float32-io", help="Use float32 inputs and outputs, for compatibility with other runtimes.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Rebuild engines that are up to date.")] = False,
    as_json: options.JsonOption = False,
    verbose: options.VerboseOption = False,
) -> None:
    """Add TensorRT engines to a bundle.

    On the target GPU, each engine is also verified against the reference outputs and timed.
    """
    from trtship.engines.builder import build

    with show_bundle_on_exit(bundle, as_json):
        build(bundle, precision=precision, target=target, max_batch=max_batch, float32_io=float32_io, force=force)

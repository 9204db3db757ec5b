"""The arguments and options that several command modules share. Typer names each flag after its parameter."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trtship.cli.console import set_verbosity
from trtship.errors import OptionError
from trtship.runtime import Screen
from trtship.runtime.results import PredictOptions

PREDICT_DEFAULTS = PredictOptions()
DATASET_FORMATS = "class directories, VOC, YOLO or COCO"

VerboseOption = Annotated[bool, Option("--verbose", "-v", callback=set_verbosity, help="Enable debug logging.")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
BundleArgument = Annotated[str, Argument(metavar="BUNDLE", help="A bundle directory from convert or export.")]

# Backend selection
DeviceOption = Annotated[str, Option(help="The device: auto, cpu, cuda or cuda:N.")]
DeviceListOption = Annotated[
    str, Option(help="The device: auto, cpu, cuda or cuda:N. For multiple GPUs, cuda:0,cuda:1 or cuda:all.")
]
PrecisionOption = Annotated[str, Option(help="The precision: auto, fp32, fp16 or int8.")]
BackendOption = Annotated[str, Option(help="The backend: auto, tensorrt, onnxruntime or openvino.")]
ExactOption = Annotated[
    bool, Option("--exact", help="Disable reduced-resolution JPEG decoding and rectangular letterboxing.")
]

# Accuracy checks
DatasetOption = Annotated[Path | None, Option(metavar="DATASET", help=f"A labelled dataset: {DATASET_FORMATS}.")]
MaxDropOption = Annotated[
    float | None,
    Option(metavar="POINTS", help="The maximum accuracy drop from FP32. Default: 0.5 top-1, or 0.3 mAP50-95."),
]
CheckConfidenceOption = Annotated[
    float | None,
    Option(
        help="The application's confidence threshold, at which scores and recall are compared with FP32. "
        "Default: 0.25 for a detector, 0.5 for a classifier."
    ),
]
SourceModelOption = Annotated[str | None, Option(help="The source PyTorch model. Default: the one in the manifest.")]
SourceWeightsOption = Annotated[
    Path | None, Option(help="The source model's checkpoint. Default: the one in the manifest.")
]

# Post-processing
ConfidenceOption = Annotated[float, Option(help="The confidence threshold that a detection must exceed.")]
IouOption = Annotated[float, Option(help="The IoU threshold for non-maximum suppression.")]
MaxDetectionsOption = Annotated[int, Option(help="The maximum number of detections per image.")]
MultiLabelOption = Annotated[bool, Option("--multi-label", help="Allow multiple classes per box.")]
TopKOption = Annotated[int, Option(help="The number of classes that a classifier returns.")]

# Cascades
ScreenOption = Annotated[
    str | None, Option(metavar="BUNDLE", help="A classifier bundle that selects the images to run the detector on.")
]
ScreenLabelOption = Annotated[
    list[str] | None, Option(help="A label of the --screen classifier that selects an image. Repeatable.")
]
ScreenThresholdOption = Annotated[
    float, Option(help="The threshold that the summed probability of the --screen-label classes must exceed.")
]


def create_screen(bundle_path: str | None, labels: list[str] | None, threshold: float) -> Screen | None:
    """Combine the three `--screen` options. Returns None if there is no `bundle_path`."""
    if bundle_path is not None:
        return Screen(bundle_path, labels or [], threshold)
    if labels or threshold != Screen.threshold:
        raise OptionError(
            "--screen-label and --screen-threshold require a classifier bundle.", remedy="Add --screen BUNDLE."
        )
    return None

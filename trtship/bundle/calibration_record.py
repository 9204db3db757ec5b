"""The schema of calibration.json."""

import msgspec

from trtship.bundle.manifest import QuantizationTarget
from trtship.bundle.schema import Record

METHOD_PREQUANTIZED = "given"  # the INT8 scales were imported from the source model


class LayerSensitivity(Record, frozen=True):
    layers: tuple[str, ...]  # layers that are quantized or excluded together
    error_fraction: float = msgspec.field(name="share")  # of the predicted output error, caused by `layers`


class QuantizedGraphRecord(Record, frozen=True):
    """The INT8 graph of one backend."""

    file: str
    int8_share: float  # the fraction of MACs that run in INT8
    excluded_layers: tuple[str, ...] = msgspec.field(default=(), name="float_layers")
    sensitivities: tuple[LayerSensitivity, ...] = msgspec.field(default=(), name="sensitive")
    agreement: float | None = None  # `AccuracyCheck.agreement` of this graph
    simulated: bool | None = None  # `AccuracyCheck.simulated` of this graph


class CalibrationRecord(Record, frozen=True):
    """The inputs and the results of a calibration run."""

    method: str  # a calibration method, or `METHOD_PREQUANTIZED`
    graphs: dict[QuantizationTarget, QuantizedGraphRecord] = msgspec.field(default_factory=dict, name="forms")
    seed: int | None = None
    images: dict[str, str] = msgspec.field(default_factory=dict)  # the SHA-256 of each calibration image, by name
    perceptual_hashes: tuple[str, ...] = msgspec.field(default=(), name="looks")  # one per calibration image
    held_out: dict[str, str] = msgspec.field(default_factory=dict)  # the SHA-256 of each validation image, by name
    skipped: dict[str, str] = msgspec.field(default_factory=dict)  # the reason for each unused file, by name
    # The SHA-256 of each labelled image that the layer search used.
    search_image_hashes: tuple[str, ...] = msgspec.field(default=(), name="searched_on")
    # The validation images that were excluded as duplicates of calibration images.
    duplicate_images: tuple[str, ...] = msgspec.field(default=(), name="overlap")

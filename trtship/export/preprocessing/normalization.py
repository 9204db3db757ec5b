"""Taking the normalization from the export options or from the model's source. There is no default."""

import logging
from collections.abc import Sequence

import numpy as np

from trtship.bundle import InputSpec
from trtship.bundle.input_spec import ChannelOrder
from trtship.errors import ExportError, OptionError, parse_choice
from trtship.export.options import MAX_NORMALIZATION_VALUE, ExportOptions, MeanStd, Normalization
from trtship.export.preprocessing.evidence import describe_evidence, find_built_in_normalization
from trtship.export.preprocessing.metadata import read_channel_order, read_mean_std
from trtship.export.sources.loaded_model import LoadedModel

log = logging.getLogger(__name__)

NORMALIZATION_REMEDY = (
    "Pass the one that the model was trained with: --normalization imagenet (ImageNet's mean and std), unit (0 to 1), "
    "symmetric (-1 to 1) or none (0 to 255), or --mean and --std."
)
# An int8 or a 16-bit input has more than one conventional range.
_RAW_PIXEL_DTYPES = ("uint8", "int32", "uint32", "int64", "uint64")


def resolve_normalization(
    model: LoadedModel, options: ExportOptions, input_spec: InputSpec
) -> tuple[MeanStd, str] | None:
    """Return the mean and std in the channel order of `input_spec`, and their origin. None if they are unknown.

    Raises:
        OptionError: `options` has only one of mean and std and the source has neither, or a value is invalid.
        ExportError: The model's integer input cannot hold the normalized values.
    """
    if options.normalization is not None:
        choice, origin = parse_choice(Normalization, options.normalization), "from --normalization"
        if choice == Normalization.UNIT and model.integer_dtype:
            choice, origin = Normalization.NONE, f"{origin} unit, which is 0 to 255 for a {model.integer_dtype} input"
        mean_std = _reorder_channels(choice.get_mean_std(input_spec.channels), ChannelOrder.RGB, input_spec)
    elif options.mean is None and options.std is None:
        return _read_source_normalization(model, input_spec)
    else:
        mean_std, origin = _read_mean_std_options(model, options, input_spec)
    if model.integer_dtype:
        _check_integer_range(mean_std, model.integer_dtype)
    return mean_std, origin


def create_unknown_normalization_error(model: LoadedModel, input_spec: InputSpec) -> ExportError:
    return ExportError(
        f"The model's input normalization is unknown, and is never assumed. {describe_evidence(model, input_spec)}",
        remedy=f"{NORMALIZATION_REMEDY} Or let `convert --data DATASET` measure the choices on labelled images.",
    )


def warn_if_normalized_twice(model: LoadedModel, input_spec: InputSpec) -> None:
    """Log a warning if the model's built-in normalization contradicts that of `input_spec`."""
    built_in = find_built_in_normalization(model, input_spec)
    if built_in and not built_in.is_compatible((input_spec.mean, input_spec.std)):
        log.warning("%s, which suggests --normalization %s instead.", built_in, built_in.suggest_normalization())


def _read_source_normalization(model: LoadedModel, input_spec: InputSpec) -> tuple[MeanStd, str] | None:
    channels, recorded = input_spec.channels, model.preprocessing
    if model.integer_dtype:
        origin = f"implied by the model's {model.integer_dtype} input"
        return (Normalization.NONE.get_mean_std(channels), origin) if model.integer_dtype in _RAW_PIXEL_DTYPES else None
    if mean_std := read_mean_std(model.metadata, channels):
        order, origin = read_channel_order(model.metadata) or input_spec.channel_order, "from the file's metadata"
    elif recorded and (recorded.channels == channels or len({*recorded.mean}) == len({*recorded.std}) == 1):
        mean_std = (recorded.mean * channels)[:channels], (recorded.std * channels)[:channels]
        order, origin = recorded.channel_order, model.preprocessing_origin
    else:
        return None
    # A graph is often edited after export to include its normalization, and keeps its head and its metadata.
    built_in = find_built_in_normalization(model, input_spec) if model.graph else None
    if built_in and not built_in.is_compatible(mean_std):
        return None
    return _reorder_channels(mean_std, order, input_spec), origin


def _reorder_channels(mean_std: MeanStd, order: ChannelOrder, input_spec: InputSpec) -> MeanStd:
    mean, std = mean_std
    return mean_std if order == input_spec.channel_order else (mean[::-1], std[::-1])


def _read_mean_std_options(model: LoadedModel, options: ExportOptions, input_spec: InputSpec) -> tuple[MeanStd, str]:
    mean, std = (
        None if values is None else _parse_channel_values(name, values, input_spec.channels)
        for name, values in (("mean", options.mean), ("std", options.std))
    )
    if max((*(mean or ()), *(std or ()))) > MAX_NORMALIZATION_VALUE:
        raise ExportError(
            f"mean and std apply to pixel values from 0 to 1, got mean={mean} and std={std}.",
            remedy="Divide them by 255.",
        )
    if mean and std:
        return (mean, std), "from --mean and --std"
    given_name, missing_name = ("mean", "std") if mean else ("std", "mean")
    source_normalization = _read_source_normalization(model, input_spec)
    if source_normalization is None:
        raise OptionError(
            f"--{given_name} was given without --{missing_name}, and the model's source records no {missing_name}.",
            remedy=f"Add --{missing_name}. If training used none, pass {'--std 1' if mean else '--mean 0'}.",
        )
    (source_mean, source_std), origin = source_normalization
    return (mean or source_mean, std or source_std), f"{given_name} from --{given_name}, {missing_name} {origin}"


def _parse_channel_values(name: str, values: float | Sequence[float], channels: int) -> tuple[float, ...]:
    """Return one value per channel. One value applies to every channel, as do three that are equal."""
    try:
        numbers = np.array(values, np.float64).ravel().tolist()
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) in (1, 3) and len(set(numbers)) == 1:
        numbers = numbers[:1] * channels
    if len(numbers) != channels or not np.isfinite(numbers).all():
        raise OptionError(
            f"{name} must be one finite number, or one for each of the model's input channels ({channels}), "
            f"got {values!r}.",
            remedy=f"Pass values such as --{name}{' 0.5' * channels}.",
        )
    return tuple(numbers)


def _check_integer_range(mean_std: MeanStd, dtype: str) -> None:
    """Raise ExportError unless each of the 256 pixel values maps to its own integer of `dtype`."""
    mean, std = map(np.array, mean_std)
    if std.min() <= 0:
        return  # `InputSpec` reports it
    low, high, limits = -mean / std, (1 - mean) / std, np.iinfo(dtype)
    if (high - low).min() < 254 or low.min() < limits.min - 1 or high.max() > limits.max + 1:
        remedy = "Pass --normalization none, for pixel values from 0 to 255."
        raise ExportError(
            f"The model's input is {dtype}, but the normalization gives values from {low.min():.3g} to "
            f"{high.max():.3g}; expected 256 distinct integers from {limits.min} to {limits.max}.",
            remedy="For -128 to 127, pass --mean 0.5019608 --std 0.00392157." if dtype == "int8" else remedy,
        )

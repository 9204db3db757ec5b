"""Building an input spec. Each setting comes from the export options, then the source, then the task's default."""

from typing import Literal

import torch
from msgspec.structs import replace

from trtship.bundle import InputSpec, Resize
from trtship.bundle.input_spec import ChannelOrder, ImageSize, PadAlign, to_height_width, to_image_size
from trtship.errors import ExportError, OptionError, parse_choice
from trtship.export.options import ExportOptions, Normalization
from trtship.export.preprocessing.metadata import read_channel_order
from trtship.export.preprocessing.normalization import resolve_normalization
from trtship.export.preprocessing.settings import DEFAULT_ORIGIN, InputSettings
from trtship.export.sources.loaded_model import LoadedModel
from trtship.export.tracing import flatten_nested


def resolve_input_settings(model: LoadedModel, options: ExportOptions, task_default: InputSpec) -> InputSettings:
    """Return the input settings of `model`. The normalization of `task_default` is never used.

    Raises:
        OptionError: An option is invalid, or has no effect on this model.
        ExportError: The normalization is invalid for this model.
    """
    default = model.preprocessing or task_default
    default_origin = model.preprocessing_origin if model.preprocessing else DEFAULT_ORIGIN
    size = options.parse_size() or model.input_size or default.size
    channels = model.channels or _infer_channel_count(model, size, default.channels)
    # A centre crop is the convention of square colour inputs. Others are framed for their subject, such as text.
    is_square_colour = isinstance(size, int) and channels == 3
    is_squashed = not model.preprocessing and default.resize == Resize.CROP and not is_square_colour
    resize = parse_choice(Resize, options.resize or (Resize.SQUASH if is_squashed else default.resize))
    metadata_order = read_channel_order(model.metadata)
    mean, std = Normalization.UNIT.get_mean_std(channels)
    input_spec = InputSpec(
        resize,
        size,
        _scale_resize_target(default, size) if resize == default.resize else size,
        InputSpec.for_yolo(size).interpolation if resize == Resize.LETTERBOX else default.interpolation,
        mean,
        std,
        channels,
        parse_choice(ChannelOrder, options.channel_order or metadata_order or default.channel_order),
        pad_value=default.pad_value if options.pad_value is None else options.pad_value,
        pad_align=parse_choice(PadAlign, options.pad_align or default.pad_align),
    )
    _check_options_have_effect(options, input_spec)
    (mean, std), normalization_origin = resolve_normalization(model, options, input_spec) or ((mean, std), None)
    order_origin = "from the file's metadata" if metadata_order else default_origin
    return InputSettings(
        replace(input_spec, mean=mean, std=std),
        "from --size" if options.size is not None else model.size_origin or default_origin,
        "from --resize" if options.resize else default_origin,
        normalization_origin,
        "from --channel-order" if options.channel_order else order_origin,
        "from --pad-value" if options.pad_value is not None else default_origin,
        "from --pad-align" if options.pad_align else default_origin,
    )


def _scale_resize_target(default: InputSpec, size: ImageSize) -> ImageSize:
    """Return the `resize_to` that keeps the crop fraction of `default` at `size`."""
    sides = zip(*map(to_height_width, (size, default.resize_to, default.size)), strict=True)
    return to_image_size(*(side * resized_side // default_side for side, resized_side, default_side in sides))


def _infer_channel_count(model: LoadedModel, size: ImageSize, default: Literal[1, 3]) -> Literal[1, 3]:
    """Run the module with `default` channels, and then with the other count.

    The first convolution does not tell, because `forward` may convert to or from greyscale before it.
    """
    counts: tuple[Literal[1, 3], ...] = (3, 1) if default == 3 else (1, 3)
    for channels in counts:
        try:
            with torch.no_grad():
                outputs = flatten_nested(model.module(torch.zeros(1, channels, *to_height_width(size))))
        except ExportError:
            break
        except Exception:
            continue
        # `x.view(-1, height * width)` accepts three channels, and returns them as three images.
        if channels == 1 or outputs[0].ndim < 2 or len(outputs[0]) != 3:
            return channels
    return default


def _check_options_have_effect(options: ExportOptions, input_spec: InputSpec) -> None:
    if input_spec.resize != Resize.LETTERBOX and (options.pad_value is not None or options.pad_align):
        raise OptionError(
            f"--pad-value and --pad-align require resize=letterbox, got resize={input_spec.resize}.",
            remedy="Add --resize letterbox, or omit them.",
        )
    if input_spec.channels == 1 and options.channel_order and input_spec.channel_order != ChannelOrder.RGB:
        raise OptionError(
            f"--channel-order {input_spec.channel_order} requires 3 input channels, but the model has 1.",
            remedy="Omit --channel-order.",
        )

"""An input spec with the origin of each of its settings."""

from dataclasses import dataclass, replace
from typing import Any, Self

from trtship.bundle import InputSpec, Resize
from trtship.bundle.input_spec import to_height_width
from trtship.export.options import Normalization

DEFAULT_ORIGIN = "default"


@dataclass(frozen=True)
class InputSettings:
    """An input spec, and a phrase such as "from --size" for each setting.

    If `normalization_origin` is None, the normalization is unknown, and that of `input_spec` is a placeholder.
    """

    input_spec: InputSpec
    size_origin: str
    resize_origin: str
    normalization_origin: str | None
    channel_order_origin: str
    pad_value_origin: str
    pad_align_origin: str

    def apply_head_conventions(self, input_spec: InputSpec) -> Self:
        """Return the settings for `input_spec`, in which the task's exporter may have replaced some defaults."""
        origins: dict[str, Any] = {
            f"{name}_origin": "the convention of the model's head"
            for name in ("channel_order", "pad_value", "pad_align")
            if getattr(input_spec, name) != getattr(self.input_spec, name)
        }
        return replace(self, input_spec=input_spec, **origins)

    def format_summary(self) -> str:
        """Return one line for each setting that has an effect, with its value and its origin."""
        spec = self.input_spec
        resize = f"{spec.resize}, {spec.interpolation}"
        if spec.resize_to != spec.size:
            resize += ", from {}x{}".format(*to_height_width(spec.resize_to))
        channel_order = f"{spec.channel_order} ({self.channel_order_origin})"
        lines = [
            f"size: {spec.height}x{spec.width} ({self.size_origin})",
            f"resize: {resize} ({self.resize_origin})",
            f"normalization: {_format_normalization(spec)} ({self.normalization_origin})",
            f"channel order: {channel_order if spec.channels == 3 else 'greyscale (the model has one input channel)'}",
        ]
        if spec.resize == Resize.LETTERBOX:
            value, alignment = (
                f"{spec.pad_value} ({self.pad_value_origin})",
                f"{spec.pad_align} ({self.pad_align_origin})",
            )
            lines.append(f"padding: {value}, {alignment}")
        return "\n  ".join(["Input:", *lines])


def _format_normalization(spec: InputSpec) -> str:
    mean, std = (" ".join(f"{value:.4g}" for value in values) for values in (spec.mean, spec.std))
    names = [choice for choice in Normalization if choice.get_mean_std(spec.channels) == (spec.mean, spec.std)]
    return ", ".join([*names, f"mean {mean}", f"std {std}"])

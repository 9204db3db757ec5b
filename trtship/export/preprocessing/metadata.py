"""The preprocessing that an ONNX file records in its `metadata_props`."""

import ast
from collections.abc import Mapping

import numpy as np

from trtship.bundle.input_spec import ChannelOrder
from trtship.export.options import MAX_NORMALIZATION_VALUE, MeanStd, Normalization

# The image metadata of the ONNX specification (MetadataProps.md), whose keys and values are case-insensitive.
_PIXEL_RANGES = {
    "nominalrange_0_255": Normalization.NONE,
    "normalized_0_1": Normalization.UNIT,
    "normalized_1_1": Normalization.SYMMETRIC,
}
_PIXEL_FORMATS = {"rgb8": ChannelOrder.RGB, "bgr8": ChannelOrder.BGR}
_MEAN_STD_KEYS = (("mean", "std"), ("image_mean", "image_std"))  # the names in timm's and Transformers' configs
_MAX_VALUE_CHARACTERS = 200


def read_channel_order(metadata: Mapping[str, str]) -> ChannelOrder | None:
    return _PIXEL_FORMATS.get(_get_entry(metadata, "image.bitmappixelformat"))


def read_mean_std(metadata: Mapping[str, str], channels: int) -> MeanStd | None:
    """Return the normalization in `metadata`, for pixel values from 0 to 1. Invalid entries are ignored."""
    for keys in _MEAN_STD_KEYS:
        try:
            mean, std = (
                np.broadcast_to(np.array(ast.literal_eval(_get_entry(metadata, key)), float), channels) for key in keys
            )
        except (ValueError, TypeError, SyntaxError, OverflowError):
            continue
        if np.isfinite([mean, std]).all() and std.min() > 0:
            scale = 255 if max(mean.max(), std.max()) > MAX_NORMALIZATION_VALUE else 1
            return tuple((mean / scale).tolist()), tuple((std / scale).tolist())
    normalization = _PIXEL_RANGES.get(_get_entry(metadata, "image.nominalpixelrange"))
    return normalization.get_mean_std(channels) if normalization else None


def _get_entry(metadata: Mapping[str, str], key: str) -> str:
    value = next((value for name, value in metadata.items() if name.lower() == key), "")
    return value[:_MAX_VALUE_CHARACTERS].strip().lower()

"""A bundle's reference outputs: sample images and the FP32 graph's outputs on them, to verify an engine against."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from trtship.bundle import ModelSpec
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.parity import compute_flattened_output_error, flatten_outputs
from trtship.runtime.postprocess import get_postprocessor_type
from trtship.types import Float32Array, IndexArray

# Takes an NHWC batch of resized images, and returns the documented outputs.
RunNetwork = Callable[[Pixels], Sequence[Float32Array]]

_MAX_VALUES = 4096  # for each image and output; all of YOLOv5n's would take 8 MB for each image
_MAX_UNSAMPLED_VALUES = 32768  # sorted rows, such as RT-DETR's 300x84, can be matched only in a complete output
_JPEG_QUALITY = 85


@dataclass(frozen=True, eq=False)
class ReferenceOutputs:
    """It is stored in a bundle as an .npz archive."""

    jpegs: list[bytes]  # already of the network's input size
    indices: list[IndexArray]  # the sampled columns of each flattened output
    values: list[Float32Array]  # for each flattened output, shaped (images, sampled columns)

    @classmethod
    def from_network(cls, images: Sequence[Pixels], run_network: RunNetwork, spec: ModelSpec) -> Self:
        """Encode resized `images` as JPEG, run the network on them, and keep a fixed random sample of its outputs."""
        jpegs = [
            simplejpeg.encode_jpeg(np.ascontiguousarray(image), _JPEG_QUALITY, _get_colorspace(spec))
            for image in images
        ]
        outputs = _run_on_jpegs(jpegs, run_network, spec, batch_size=1)
        rng, widths = np.random.default_rng(0), [output.shape[1] for output in outputs]
        can_sort_rows = spec.head is not None and get_postprocessor_type(spec).get_grid_head(spec) is None
        max_unsampled_width = _MAX_UNSAMPLED_VALUES if can_sort_rows else _MAX_VALUES
        indices = [
            np.sort(rng.choice(width, width if width <= max_unsampled_width else _MAX_VALUES, replace=False))
            for width in widths
        ]
        return cls(jpegs, indices, [output[:, columns] for output, columns in zip(outputs, indices, strict=True)])

    def compute_error(self, run_network: RunNetwork, spec: ModelSpec, batch_size: int = 1) -> float:
        """The relative error of `run_network`, which is called with up to `batch_size` images at a time."""
        outputs = _run_on_jpegs(self.jpegs, run_network, spec, batch_size)
        sampled = [output[:, columns] for output, columns in zip(outputs, self.indices, strict=True)]
        return compute_flattened_output_error(self.values, sampled, spec)

    def to_bytes(self) -> bytes:
        jpegs = [np.frombuffer(jpeg, np.uint8) for jpeg in self.jpegs]
        groups: dict[str, Sequence[NDArray[Any]]] = {"jpeg": jpegs, "indices": self.indices, "values": self.values}
        arrays = {f"{name}{index}": array for name, group in groups.items() for index, array in enumerate(group)}
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as archive:
            jpegs, indices, values = (
                [archive[key] for key in archive if key.startswith(name)] for name in ("jpeg", "indices", "values")
            )
        return cls([jpeg.tobytes() for jpeg in jpegs], indices, values)


def _get_colorspace(spec: ModelSpec) -> str:
    """Return simplejpeg's name for the channels of a resized image."""
    input_spec = spec.preprocessing
    return "GRAY" if input_spec.channels == 1 else input_spec.channel_order.upper()


def _run_on_jpegs(
    jpegs: Sequence[bytes], run_network: RunNetwork, spec: ModelSpec, batch_size: int
) -> list[Float32Array]:
    images = np.stack([simplejpeg.decode_jpeg(jpeg, _get_colorspace(spec)) for jpeg in jpegs])
    batches = (images[start : start + batch_size] for start in range(0, len(images), batch_size))
    outputs = [flatten_outputs(run_network(batch), spec) for batch in batches]
    return [np.concatenate(parts) for parts in zip(*outputs, strict=True)]

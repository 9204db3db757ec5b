"""The host side of nms.cu: its tables and buffers, and the results that it writes to pinned memory."""

import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np

from trtship.bundle import Binding, EngineBindings, ModelSpec, TensorFormat
from trtship.bundle.heads.detection import BoxFormat
from trtship.errors import NonFiniteError, OptionError
from trtship.runtime.cuda.driver import CudaStream
from trtship.runtime.cuda.memory import (
    GrowableBuffer,
    ParameterTable,
    ceil_div,
    round_up_to_power_of_two,
    upload_constant,
)
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.postprocess.heads import HeadLayout, HeadLevel, get_head_layout
from trtship.runtime.postprocess.nms import round_down_to_float32
from trtship.runtime.results import MAX_CANDIDATES, Detections, Outcome, PredictOptions

KERNEL_FILE = "nms.cu"

# These mirror the structs in nms.cu.
_VIEW = np.dtype([("data", "u8"), ("image_stride", "i8"), ("cell_stride", "i4"), ("value_stride", "i4")], align=True)
_LEVEL = np.dtype([("views", _VIEW, 2), ("row_count", "i4"), ("rows_per_cell", "i4"), ("is_half", "i4")], align=True)
_HEAD = np.dtype([("levels", "u8"), ("priors", "u8"), ("fields", "i4", 7), ("box_scale", "f4", 2)], align=True)
_BOX_FORMATS = (None, BoxFormat.CXCYWH, BoxFormat.XYXY, BoxFormat.XYWH, BoxFormat.YXYX, BoxFormat.YOLOX)
_SETTINGS = struct.Struct("4Q3f4i")
_BATCH_HEADER = "Q2i"  # followed by each image's ResizeTransform
_COUNTERS = struct.Struct("3i")
_BOX_BYTES, _KEY_BYTES = 24, 8

_BLOCK_THREADS, _TILE_SIZE = 256, 1024


class CudaNms:
    """Thresholding, box decoding, NMS and box scaling on the outputs at `addresses`, by tensor name.

    Options and buffers reach the kernels through `table`, so no change of options invalidates a graph.
    """

    def __init__(
        self,
        stream: CudaStream,
        table: ParameterTable,
        spec: ModelSpec,
        bindings: EngineBindings,
        addresses: Mapping[str, int],
        max_batch: int,
        owner: ExitStack,
    ) -> None:
        self._stream, self._labels, self._max_batch = stream, spec.labels, max_batch
        self._layout = layout = get_head_layout(spec)
        if layout.row_count * layout.class_count >= 2**31:
            raise OptionError(
                f"NMS on the GPU needs boxes x classes < 2^31, got {layout.row_count} x {layout.class_count}.",
                remedy="Export with a smaller --size.",
            )
        levels = [
            _describe_level(layout, level, parts, addresses)
            for level, parts in zip(layout.levels, bindings.outputs.values(), strict=True)
        ]
        priors = 0 if layout.priors is None else upload_constant(stream, layout.priors, owner)
        score_count, label_count = (1, layout.class_count) if layout.class_index else (layout.class_count, 0)
        sizes = (layout.row_count, layout.value_count, score_count, layout.objectness, layout.reg_max)
        fields = (*sizes, _BOX_FORMATS.index(layout.box_format), label_count)
        levels_pointer = upload_constant(stream, np.array(levels, _LEVEL), owner)
        self._head = np.array((levels_pointer, priors, fields, layout.box_scale or (1, 1)), _HEAD)

        self._settings, settings = table.reserve_items(np.uint8, _SETTINGS.size)
        field_counts = (len(ResizeTransform._fields) * count for count in range(max_batch + 1))
        self._batch_structs = [struct.Struct(f"{_BATCH_HEADER}{count}i") for count in field_counts]  # by image count
        self._batch, batch = table.reserve_items(np.uint8, self._batch_structs[-1].size)
        _, counters = table.reserve_items(
            np.uint8, _COUNTERS.size * max_batch
        )  # zero on the host: each upload resets them
        self._table_pointers = (settings, batch, counters)
        self._keys, self._selected_boxes = GrowableBuffer(stream.context, owner), GrowableBuffer(stream.context, owner)
        self._keys.ensure_capacity(_KEY_BYTES * layout.row_count * max_batch)  # enough for one class for each row
        host_counters = stream.context.allocate_pinned_array((_COUNTERS.size * max_batch,), np.uint8, owner)
        self._counters, self._counters_address = host_counters.data, np.uint64(host_counters.ctypes.data)
        self._results_owner = owner.enter_context(ExitStack())
        self._capacity = self._key_capacity = 0  # for each image
        self._options: PredictOptions | None = None

    def configure_batch(self, transforms: Sequence[ResizeTransform], options: PredictOptions) -> None:
        """Fill in the table for the next batch."""
        if options is not self._options and options != self._options:
            self._apply_options(options)
        count = len(transforms)
        self._key_capacity = min(self._keys.capacity // _KEY_BYTES // count, 2**31 - 1)
        fields = itertools.chain.from_iterable(transforms)
        self._batch_structs[count].pack_into(self._batch, 0, self._keys.pointer, self._key_capacity, count, *fields)

    def enqueue_kernels(self, batch_size: int) -> None:
        """`batch_size` may exceed the number of images that were configured."""
        arguments, launch_kernel = (self._head, *self._table_pointers), self._stream.launch_kernel
        row_blocks = ceil_div(self._layout.row_count, _BLOCK_THREADS)
        launch_kernel(KERNEL_FILE, "find_candidates", (row_blocks, batch_size), _BLOCK_THREADS, *arguments)
        launch_kernel(
            KERNEL_FILE, "decode_and_suppress", (1, batch_size), _TILE_SIZE, *arguments, self._counters_address
        )

    def collect_results(self, image_count: int) -> list[Outcome] | None:
        """Copy out the results of a synchronized batch of `image_count` images.

        Returns None if an image had more candidates than the key buffer holds, which only `multi_label` allows. The
        buffer has then grown, and the batch must be configured and run again.
        """
        counters = list(_COUNTERS.iter_unpack(self._counters[: image_count * _COUNTERS.size]))
        if (max_candidate_count := max(counters)[0]) > self._key_capacity:
            self._keys.ensure_capacity(_KEY_BYTES * max_candidate_count * image_count)
            return None
        return [
            NonFiniteError()
            if not_finite
            else Detections(scores[:end].copy(), class_ids[:end].copy(), self._labels, xyxy[:end].copy(), candidates)
            for (candidates, not_finite, end), (xyxy, scores, class_ids) in zip(counters, self._results, strict=False)
        ]

    def _apply_options(self, options: PredictOptions) -> None:
        self._options = None
        if options.max_detections > self._capacity:
            self._allocate_results(round_up_to_power_of_two(options.max_detections))
        pointers = (self._selected_boxes.pointer, *(array.ctypes.data for array in self._results[0]))
        logit_threshold = self._layout.compute_logit_threshold(options.confidence)
        iou = round_down_to_float32(options.iou) if self._layout.nms else math.inf
        thresholds = (logit_threshold, round_down_to_float32(options.confidence), iou)
        limits = (options.multi_label, options.max_detections, MAX_CANDIDATES, self._capacity)
        _SETTINGS.pack_into(self._settings, 0, *pointers, *thresholds, *limits)
        self._options = options

    def _allocate_results(self, capacity: int) -> None:
        """The kernel writes these pinned arrays directly, so only NMS outputs cross PCIe, with no copy node."""
        self._capacity, shape = 0, (self._max_batch, capacity)
        self._results_owner.close()
        allocate = self._stream.context.allocate_pinned_array
        fields = (((*shape, 4), "float32"), (shape, "float32"), (shape, "int64"))
        # For each image, its xyxy, scores and class IDs.
        self._results = list(zip(*(allocate(size, dtype, self._results_owner) for size, dtype in fields), strict=True))
        self._selected_boxes.ensure_capacity(_BOX_BYTES * self._max_batch * capacity)
        self._capacity = capacity


def _describe_level(
    layout: HeadLayout, level: HeadLevel, parts: Sequence[Binding], addresses: Mapping[str, int]
) -> tuple[object, ...]:
    """The fields of a Level. `parts` is one tensor, or one of box values and one of class values."""
    first = parts[0]
    channels_last, itemsize = first.format == TensorFormat.HWC8, np.dtype(first.dtype).itemsize

    def describe_view(binding: Binding, first_value: int) -> tuple[int, int, int, int]:
        if channels_last:
            cell_stride, value_stride = binding.shape[0], 1
        else:
            cell_stride, value_stride = (1, level.row_count) if level.transposed else (layout.value_count, 1)
        pointer = addresses[binding.name] + first_value * value_stride * itemsize
        return pointer, binding.nbytes // itemsize, cell_stride, value_stride

    first_class = layout.class_columns.start if len(parts) == 1 else 0
    rows_per_cell = level.row_count // (first.shape[1] * first.shape[2]) if channels_last else 1
    views = [describe_view(first, 0), describe_view(parts[-1], first_class)]
    return views, level.row_count, rows_per_cell, first.dtype == "float16"

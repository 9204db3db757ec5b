"""The host side of preprocess.cu: it uploads a batch's images, and launches the kernels that resize them."""

import math
import struct
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from trtship.bundle import EngineBindings, InputSpec, Resize, TensorFormat
from trtship.runtime.cuda.driver import CudaStream
from trtship.runtime.cuda.memory import GrowableBuffer, ParameterTable, align_size, ceil_div, upload_constant
from trtship.runtime.imaging.device_arrays import DeviceImage
from trtship.runtime.imaging.preprocessing import FILTER_RADIUS, build_normalization_lut, create_identity_transform
from trtship.runtime.pipelines.interface import PreprocessedImage

KERNEL_FILE = "preprocess.cu"

_HEADER_FIELD_COUNT, _SOURCE_FIELD_COUNT = 2, 12  # of the structs SourceTable and Source, all 64 bits wide
_INPUT_TENSOR = np.dtype([("pointers", "u8", 2), ("sizes", "i4", 5)], align=True)
_LINEAR_TAP_STRIDE = 4
_BLOCK_THREADS, _TAP_BLOCK_THREADS = 256, 32


class CudaPreprocessor:
    """Writes the network's input at `input_pointer`, in the layout of `bindings`."""

    def __init__(
        self,
        stream: CudaStream,
        table: ParameterTable,
        input_spec: InputSpec,
        bindings: EngineBindings,
        input_pointer: int,
        max_batch: int,
        owner: ExitStack,
    ) -> None:
        self._stream, self._identity_transform = stream, create_identity_transform(input_spec)
        self._width, self._height, self._pad_value = input_spec.width, input_spec.height, input_spec.pad_value
        self._line_count = self._width + self._height  # each column and each row has one set of filter taps
        self._filter_radius = 0 if input_spec.resize == Resize.LETTERBOX else FILTER_RADIUS[input_spec.interpolation]
        self._is_bgr, self._kernel_suffix = input_spec.is_bgr, "luma" if input_spec.channels == 1 else "image"
        lut = build_normalization_lut(input_spec).astype(bindings.input.dtype)
        lut_pointer = upload_constant(stream, lut.view(f"u{lut.itemsize}").astype(np.uint32), owner)
        cell_stride = bindings.input.shape[0] if bindings.input.format == TensorFormat.HWC8 else 0
        sizes = (self._width, self._height, lut.dtype == np.float16, bindings.space_to_depth, cell_stride)
        self._tensor = np.array(((input_pointer, lut_pointer), sizes), _INPUT_TENSOR)
        field_counts = [_HEADER_FIELD_COUNT + _SOURCE_FIELD_COUNT * count for count in range(max_batch + 1)]
        self._table, self._table_pointer = table.reserve_items(np.int64, field_counts[-1])
        self._table_structs = [struct.Struct(f"{count}q") for count in field_counts]  # by image count
        self._pixels, self._taps = GrowableBuffer(stream.context, owner), GrowableBuffer(stream.context, owner)

    def upload_batch(self, batch: Sequence[PreprocessedImage]) -> None:
        """Start copying the images, which are on the device or in pinned memory, and fill in their table.

        The sizes of the copies vary, so this is not part of a graph.
        """
        pointers, fields, tap_count = self._copy_pixels(batch), [len(batch)], 0
        for image in batch:
            pixels, transform = image.pixels, self._identity_transform if image.resized else image.transform
            if isinstance(pixels, DeviceImage):
                width, height = pixels.size
                fields += (pixels.pointer, *pixels.strides)
            else:
                height, width, channels = pixels.shape  # a reduced JPEG is smaller than the source size in `transform`
                fields += (pointers[image.pinned_address], channels * width, channels, channels == 3)
            if self._is_bgr and not image.resized:  # start at the blue channel, and negate the channel stride
                fields[-4] += 2 * fields[-1]
                fields[-1] *= -1
            tap_stride = _LINEAR_TAP_STRIDE
            if self._filter_radius:  # the first pixel's index, the tap count, the weights, and 2 spare for rounding
                scale = max(width / transform.resized_width, height / transform.resized_height, 1)
                tap_stride = 2 + 2 * math.ceil(self._filter_radius * scale) + 2
            fields += (tap_count, tap_stride, width, height, *transform[2:])
            tap_count += self._line_count * tap_stride
        self._taps.ensure_capacity(4 * tap_count)
        self._table_structs[len(batch)].pack_into(self._table, 0, self._taps.pointer, *fields)

    def enqueue_kernels(self, batch_size: int) -> None:
        """Launch the kernels. `batch_size` may exceed the number of images that were uploaded."""
        launch_kernel, table = self._stream.launch_kernel, self._table_pointer
        tap_grid = (ceil_div(self._line_count, _TAP_BLOCK_THREADS), batch_size)
        tap_arguments = (tap_grid, _TAP_BLOCK_THREADS, table, np.int32(self._width), np.int32(self._height))
        pixel_grid = (ceil_div(self._width * self._height, _BLOCK_THREADS), batch_size)
        pixel_arguments = (pixel_grid, _BLOCK_THREADS, table, self._tensor)
        if self._filter_radius:
            launch_kernel(KERNEL_FILE, "compute_resample_taps", *tap_arguments, np.int32(self._filter_radius))
            launch_kernel(KERNEL_FILE, f"resample_{self._kernel_suffix}", *pixel_arguments)
        else:
            launch_kernel(KERNEL_FILE, "compute_letterbox_taps", *tap_arguments)
            launch_kernel(KERNEL_FILE, f"letterbox_{self._kernel_suffix}", *pixel_arguments, np.int32(self._pad_value))

    def _copy_pixels(self, batch: Sequence[PreprocessedImage]) -> dict[int, int]:
        """Issue one copy for each run of adjacent buffers. Returns the device pointer for each host address."""
        sizes = {}
        for image in batch:
            if image.pinned_address:
                sizes[image.pinned_address] = align_size(image.nbytes)
        self._pixels.ensure_capacity(sum(sizes.values()))
        pointers, run_start, pointer = {}, 0, self._pixels.pointer
        for address in sorted(sizes):
            run_start, pointers[address] = run_start or address, pointer
            pointer += sizes[address]
            if (end := address + sizes[address]) not in sizes:
                self._stream.copy_to_device(pointers[run_start], run_start, end - run_start)
                run_start = 0
        return pointers

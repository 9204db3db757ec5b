"""Pinned and device memory management: growable buffers, a kernel parameter table and a pool for decoded images."""

import os
import sys
import threading
import weakref
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trtship.runtime.cuda.driver import CudaContext, CudaStream, view_host_memory
from trtship.runtime.imaging.images import Pixels

ALIGNMENT = 256
_BLOCK_SIZE = 16 << 20


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def align_size(size: int) -> int:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


def upload_constant(stream: CudaStream, array: NDArray[Any], owner: ExitStack) -> np.uint64:
    """Returns a device pointer to a copy of `array`."""
    array = np.ascontiguousarray(array)
    pointer = stream.context.allocate_device(array.nbytes, owner)
    stream.copy_to_device(pointer, array.ctypes.data, array.nbytes)
    stream.synchronize()
    return np.uint64(pointer)


class GrowableBuffer:
    """Device memory whose capacity only grows. Kernels read `pointer` from a table, so growth invalidates no graph."""

    def __init__(self, context: CudaContext, owner: ExitStack) -> None:
        self._context, self._owner = context, owner.enter_context(ExitStack())
        self.pointer = self.capacity = 0

    def ensure_capacity(self, size: int) -> None:
        """Grow to at least `size` bytes. Growth discards the content, so no pending work may use the buffer."""
        if size > self.capacity:
            self.pointer = self.capacity = 0
            self._owner.close()
            capacity = size + size // 4
            self.pointer, self.capacity = self._context.allocate_device(capacity, self._owner), capacity


class ParameterTable:
    """The kernel parameters that vary between batches. A graph uploads them all with one copy."""

    def __init__(self, stream: CudaStream, max_batch: int, owner: ExitStack) -> None:
        capacity = ALIGNMENT * (max_batch + 4)
        self._stream, self._size = stream, 0
        self._host = stream.context.allocate_pinned_array((capacity,), np.uint8, owner)
        self._pointer = stream.context.allocate_device(capacity, owner)

    def reserve_items(self, dtype: DTypeLike, count: int) -> tuple[memoryview, np.uint64]:
        """Returns the zeroed host bytes of `count` items, and the device pointer that they are uploaded to."""
        start, size = self._size, np.dtype(dtype).itemsize * count
        self._size += align_size(size)
        assert self._size <= len(self._host)
        return self._host[start : start + size].data, np.uint64(self._pointer + start)

    def upload_parameters(self) -> None:
        self._stream.copy_to_device(self._pointer, self._host.ctypes.data, self._size)


class _PinnedBlock:
    """Pinned memory that is freed together with the last array that refers to it."""

    def __init__(self, context: CudaContext, size: int) -> None:
        self.address = context.allocate_pinned(size)
        self.array = view_host_memory(self.address, size)
        weakref.finalize(self.array, _free_block, context, self.address, os.getpid()).atexit = False

    def is_unused(self) -> bool:
        """Each NumPy view holds a reference to `array`. The other two are the attribute and the call's argument."""
        return sys.getrefcount(self.array) == 2


def _free_block(context: CudaContext, address: int, process_id: int) -> None:
    if os.getpid() == process_id:  # a forked child must not call CUDA
        context.free_pinned(address)


class PinnedPool:
    """A thread-safe bump allocator for decoded images. Consecutive buffers are adjacent, so one copy uploads many.

    A block is reused once no array refers to it, so neither a failed nor a cancelled image needs an explicit release.
    """

    def __init__(self, context: CudaContext, min_block_size: int) -> None:
        self._context, self._lock = context, threading.Lock()
        self._block_size = align_size(max(min_block_size, _BLOCK_SIZE))
        self._blocks = [self._create_block()]  # the first is the one being filled
        self._offset = 0

    def allocate_buffer(self, size: int) -> tuple[Pixels, int]:
        """Returns a buffer of `size` bytes, which must fit in a block, and its address."""
        with self._lock:
            block, start = self._blocks[0], self._offset
            if block.is_unused():  # restart at offset 0, which is still in the CPU cache
                start = 0
            elif start + size > self._block_size:
                block, start = next(filter(_PinnedBlock.is_unused, self._blocks), None) or self._create_block(), 0
                self._blocks = [block, *(other for other in self._blocks if other is not block)]
            self._offset = start + align_size(size)
            return block.array[start : start + size], block.address + start

    def close(self) -> None:
        self._blocks.clear()

    def _create_block(self) -> _PinnedBlock:
        # The trailing padding keeps two blocks' buffers from being adjacent: one copy must not span two allocations.
        return _PinnedBlock(self._context, self._block_size + ALIGNMENT)

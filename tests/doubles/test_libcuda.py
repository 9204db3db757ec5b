"""The test driver must enforce the rules of the CUDA driver API, since the other CUDA tests rely on that."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest

from trtship.errors import BackendError
from trtship.runtime.cuda.driver import CudaStream, get_primary_context

pytestmark = pytest.mark.test_driver


@pytest.fixture
def stream():
    with closing(CudaStream(0)) as new_stream, new_stream.context:
        yield new_stream


@pytest.fixture
def owner(stream):
    with ExitStack() as stack:
        yield stack


def test_stream_defers_work_and_graph_reads_memory_at_execution(stream, owner):
    source, target = (stream.context.allocate_pinned_array((4,), np.uint8, owner) for _ in range(2))
    pointer = stream.context.allocate_device(4, owner)
    stream.copy_to_host(target, pointer)
    assert not target.any()
    stream.synchronize(spin=False)
    assert (target == 0xFF).all()
    launch = stream.capture_graph(
        lambda: (stream.copy_to_device(pointer, source.ctypes.data, 4), stream.copy_to_host(target, pointer)), owner
    )
    stream.synchronize()
    assert (target == 0xFF).all()
    launch()
    source[:] = 7
    stream.synchronize()
    assert (target == 7).all()


def test_stream_requires_its_context_to_be_current(stream, owner):
    pointer = stream.context.allocate_device(4, owner)
    with ThreadPoolExecutor(1) as other_thread, pytest.raises(BackendError, match="INVALID_CONTEXT"):
        other_thread.submit(stream.fill_zeros, pointer, 4).result()
    with get_primary_context(1), pytest.raises(BackendError, match="INVALID_HANDLE"):
        stream.fill_zeros(pointer, 4)


@pytest.mark.parametrize("call", ["allocate", "synchronize", "block", "load", "pageable"])
def test_forbidden_call_invalidates_capture(stream, owner, call):
    pointer, pageable = stream.context.allocate_device(4, owner), np.zeros(4, np.uint8)
    make_forbidden_call = {
        "allocate": lambda: stream.context.allocate_device(4, owner),
        "synchronize": stream.synchronize,
        "block": lambda: stream.synchronize(spin=False),
        "load": lambda: stream.launch_kernel("nms.cu", "find_candidates", (1, 1), 1),
        "pageable": lambda: stream.copy_to_device(pointer, pageable.ctypes.data, 4),
    }[call]

    def enqueue():
        with pytest.raises(BackendError, match="CAPTURE"):
            make_forbidden_call()

    with pytest.raises(BackendError, match=r"cuStreamEndCapture.*INVALIDATED"):
        stream.capture_graph(enqueue, owner)
    stream.synchronize()


def test_copies_are_bounds_checked(stream, owner):
    host, pointer = (
        stream.context.allocate_pinned_array((8,), np.uint8, owner),
        stream.context.allocate_device(8, owner),
    )
    for copy in (
        lambda: stream.copy_to_device(pointer + 1, host.ctypes.data, 8),
        lambda: stream.copy_to_device(pointer, host.ctypes.data + 1, 8),
        lambda: stream.copy_to_host(host, pointer + 1),
        lambda: stream.fill_zeros(pointer, 9),
    ):
        with pytest.raises(BackendError, match="INVALID_VALUE"):
            copy()

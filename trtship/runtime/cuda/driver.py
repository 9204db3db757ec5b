"""Every call to the CUDA driver and to NVRTC, through NVIDIA's cuda-python."""

import ctypes
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from trtship.errors import BackendError, UnavailableError, summarize_exception
from trtship.extras import format_install_command, import_optional

Launcher = Callable[[], object]
KernelArgument = np.generic | NDArray[Any]  # a scalar, or a structured array with the layout of a C struct

# 580 is the oldest driver that supports CUDA 13, which trtship's extras install.
DRIVER_REMEDY = "Install NVIDIA driver 580 or later (Ubuntu: sudo ubuntu-drivers install)"
DOCTOR_REMEDY = "Run: trtship doctor"
MIN_SM = 75


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int  # the compute capability, as in sm75
    memory_bytes: int  # in bytes


def is_driver_installed() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _call_checked(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a cuda-python function, and return its first output or None. Raises BackendError for a nonzero status."""
    result = function(*arguments)
    if status := result[0]:
        out_of_memory = "OUT_OF_MEMORY" in status.name
        remedy = "Free GPU memory, or build with a smaller --max-batch." if out_of_memory else DOCTOR_REMEDY
        raise BackendError(f"{function.__name__} failed with {status.name}.", remedy=remedy)
    return result[1] if len(result) > 1 else None


@cache
def _load_driver() -> Any:
    if not is_driver_installed():
        raise UnavailableError("This machine has no NVIDIA driver.", remedy=f"{DRIVER_REMEDY}, or use the CPU.")
    cuda = import_optional("cuda.bindings.driver")
    (status,) = cuda.cuInit(0)
    if int(status) != 0:
        raise UnavailableError(
            f"The NVIDIA driver failed to initialize: cuInit returned {status.name}.",
            remedy="Check nvidia-smi and CUDA_VISIBLE_DEVICES.",
        )
    return cuda


def get_driver_version() -> str:
    """The newest CUDA version that the driver supports, such as "13.0"."""
    version = _call_checked(_load_driver().cuDriverGetVersion)
    return f"{version // 1000}.{version % 1000 // 10}"


def check_supported(gpu: Gpu) -> None:
    """Raises UnavailableError if `gpu` or the driver is too old. `gpu` is checked first: no update can fix it."""
    if gpu.sm < MIN_SM:
        raise UnavailableError(
            f"The {gpu.name} is sm{gpu.sm}, and CUDA 13 needs sm{MIN_SM} or later.",
            remedy="Use the CPU, or a newer GPU.",
        )
    if float(get_driver_version()) < 13:
        raise UnavailableError(
            f"The driver supports CUDA {get_driver_version()}; expected 13 or later.", remedy=DRIVER_REMEDY
        )


def get_gpu_count() -> int:
    return int(_call_checked(_load_driver().cuDeviceGetCount))


def describe_gpu(index: int) -> Gpu:
    """The properties of GPU `index`. Raises UnavailableError if it does not exist, or there is no driver."""
    if index >= get_gpu_count():
        raise UnavailableError(
            f"There is no GPU {index}: the driver reports {get_gpu_count()}, indexed from 0.",
            remedy="Check the device index and CUDA_VISIBLE_DEVICES.",
        )
    cuda = _load_driver()
    device, attribute = _call_checked(cuda.cuDeviceGet, index), cuda.CUdevice_attribute
    major = _call_checked(cuda.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = _call_checked(cuda.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = _call_checked(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
    return Gpu(name, major * 10 + minor, _call_checked(cuda.cuDeviceTotalMem, device))


def find_local_gpu() -> Gpu | None:
    """GPU 0, or None if there is no GPU or no driver."""
    try:
        return describe_gpu(0)
    except UnavailableError:
        return None


@cache
def compile_kernels(filename: str, sm: int) -> bytes:
    """Compile one of this package's .cu files to a cubin for compute capability `sm`. This needs no GPU."""
    nvrtc = import_optional("cuda.bindings.nvrtc")
    source = resources.files(__package__).joinpath(filename).read_bytes()
    try:
        program = _call_checked(nvrtc.nvrtcCreateProgram, source, filename.encode(), 0, [], [])
    except RuntimeError as error:
        raise UnavailableError(
            f"NVRTC failed to load: {summarize_exception(error)}.", remedy=f"Run: {format_install_command('rtx')}"
        ) from error
    try:
        # A fused multiply-add rounds once where NumPy rounds twice, and the two must keep the same boxes.
        options = [f"--gpu-architecture=sm_{sm}".encode(), b"--std=c++17", b"--fmad=false"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status) != 0:
            log = b" " * _call_checked(nvrtc.nvrtcGetProgramLogSize, program)
            _call_checked(nvrtc.nvrtcGetProgramLog, program, log)
            raise UnavailableError(
                f"NVRTC cannot compile {filename} for sm{sm}: {log.decode().strip(chr(0)).strip()}",
                remedy=f"Run: {format_install_command('rtx', '--upgrade')}",
            )
        cubin: bytes = b" " * _call_checked(nvrtc.nvrtcGetCUBINSize, program)
        _call_checked(nvrtc.nvrtcGetCUBIN, program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def view_host_memory(address: int, size: int) -> NDArray[np.uint8]:
    """An array over `size` bytes at `address`, which does not own them."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


class CudaContext:
    """A GPU's primary context, which PyCUDA, CuPy and PyTorch can share. A `with` block makes it current.

    Methods must be called inside such a block, unless documented otherwise. Memory is freed when its `owner` closes.
    """

    def __init__(self, index: int) -> None:
        self.gpu, self.index, self._cuda = describe_gpu(index), index, _load_driver()
        # It is never released: the last release would reset it under any library that has kernels loaded there.
        self._handle = _call_checked(self._cuda.cuDevicePrimaryCtxRetain, _call_checked(self._cuda.cuDeviceGet, index))

    def __enter__(self) -> None:
        _call_checked(self._cuda.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        self._cuda.cuCtxPopCurrent()

    def allocate_device(self, size: int, owner: ExitStack) -> int:
        """A device pointer to `size` uninitialized bytes."""
        pointer = _call_checked(self._cuda.cuMemAlloc, max(size, 1))
        owner.callback(self._cuda.cuMemFree, pointer)
        return int(pointer)

    def allocate_pinned(self, size: int) -> int:
        """The address of new pinned memory, which every GPU can read and write. It needs no current context."""
        with self:
            flags = self._cuda.CU_MEMHOSTALLOC_PORTABLE | self._cuda.CU_MEMHOSTALLOC_DEVICEMAP
            return int(_call_checked(self._cuda.cuMemHostAlloc, max(size, 1), flags))

    def free_pinned(self, address: int) -> None:
        """Free memory from `allocate_pinned`. It needs no current context."""
        with self:
            self._cuda.cuMemFreeHost(address)

    def allocate_pinned_array(self, shape: tuple[int, ...], dtype: DTypeLike, owner: ExitStack) -> NDArray[Any]:
        """A zeroed array. With unified addressing, kernels access it at its host address."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        owner.callback(self.free_pinned, address := self.allocate_pinned(size))
        array = view_host_memory(address, size)
        array.fill(0)
        return array.view(dtype).reshape(shape)

    def can_access_pointer(self, pointer: int) -> bool:
        """Whether `pointer` is on this GPU and in this context. Memory of a stream-ordered pool has no context."""
        attributes = self._cuda.CUpointer_attribute
        status, index = self._cuda.cuPointerGetAttribute(attributes.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, pointer)
        if int(status) != 0 or int(index) != self.index:
            return False
        status, context = self._cuda.cuPointerGetAttribute(attributes.CU_POINTER_ATTRIBUTE_CONTEXT, pointer)
        return int(status) != 0 or int(context) in (0, int(self._handle))

    def synchronize_stream(self, stream: int) -> None:
        _call_checked(self._cuda.cuStreamSynchronize, stream)

    def get_free_memory(self) -> int:
        return int(_call_checked(self._cuda.cuMemGetInfo))


@cache
def get_primary_context(index: int) -> CudaContext:
    return CudaContext(index)


class CudaStream:
    """A non-blocking stream on the GPU `index`. Every method but `close` needs `context` to be current."""

    def __init__(self, index: int) -> None:
        self.context = get_primary_context(index)
        self._cuda = cuda = _load_driver()
        self._modules: dict[str, Any] = {}
        with self.context:
            self._stream = _call_checked(cuda.cuStreamCreate, cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
            flags = cuda.CUevent_flags
            self._event = _call_checked(
                cuda.cuEventCreate, flags.CU_EVENT_BLOCKING_SYNC | flags.CU_EVENT_DISABLE_TIMING
            )
        self.handle = int(self._stream)

    def copy_to_device(self, pointer: int, address: int, size: int) -> None:
        """Enqueue a copy of `size` bytes from the host `address` to the device `pointer`."""
        _call_checked(self._cuda.cuMemcpyHtoDAsync, pointer, address, size, self._stream)

    def copy_to_host(self, array: NDArray[Any], pointer: int) -> None:
        """Enqueue a copy from the device `pointer` to the pinned `array`."""
        _call_checked(self._cuda.cuMemcpyDtoHAsync, array.ctypes.data, pointer, array.nbytes, self._stream)

    def fill_zeros(self, pointer: int, size: int) -> None:
        _call_checked(self._cuda.cuMemsetD8Async, pointer, 0, size, self._stream)

    def launch_kernel(
        self, filename: str, kernel: str, grid: tuple[int, int], block_size: int, *arguments: KernelArgument
    ) -> None:
        """Enqueue `kernel`. The first launch from `filename` loads its module, which is illegal during a capture."""
        if filename not in self._modules:
            self._modules[filename] = _call_checked(
                self._cuda.cuModuleLoadData, compile_kernels(filename, self.context.gpu.sm)
            )
        function = _call_checked(self._cuda.cuModuleGetFunction, self._modules[filename], kernel.encode())
        values = [np.array(argument) for argument in arguments]
        addresses = np.array([value.ctypes.data for value in values], np.uint64)
        _call_checked(
            self._cuda.cuLaunchKernel, function, *grid, 1, block_size, 1, 1, 0, self._stream, addresses.ctypes.data, 0
        )

    def capture_graph(self, enqueue: Launcher, owner: ExitStack) -> Launcher:
        """Capture the work that `enqueue` adds to this stream, and return a function that launches the graph."""
        cuda = self._cuda
        # In thread-local mode other threads may continue to use CUDA, unless they synchronize the whole device.
        _call_checked(
            cuda.cuStreamBeginCapture, self._stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        )
        try:
            enqueue()
        except BaseException:
            status, graph = cuda.cuStreamEndCapture(self._stream)
            if int(status) == 0:
                cuda.cuGraphDestroy(graph)
            raise
        graph = _call_checked(cuda.cuStreamEndCapture, self._stream)
        owner.callback(cuda.cuGraphDestroy, graph)
        executable = _call_checked(cuda.cuGraphInstantiate, graph, 0)
        owner.callback(cuda.cuGraphExecDestroy, executable)
        return partial(_call_checked, cuda.cuGraphLaunch, executable, self._stream)

    def synchronize(self, *, spin: bool = True) -> None:
        """Wait for the stream. `spin=True` has the lowest latency; `spin=False` frees the core for decoding."""
        if spin:
            _call_checked(self._cuda.cuStreamSynchronize, self._stream)
        else:
            _call_checked(self._cuda.cuEventRecord, self._event, self._stream)
            _call_checked(self._cuda.cuEventSynchronize, self._event)

    def close(self) -> None:
        with self.context:
            for module in self._modules.values():
                self._cuda.cuModuleUnload(module)
            self._cuda.cuEventDestroy(self._event)
            self._cuda.cuStreamDestroy(self._stream)

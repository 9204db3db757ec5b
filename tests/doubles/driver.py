"""Building and loading the test driver. libcuda.c lists what it enforces."""

import ctypes
import os
import re
import subprocess
from importlib import resources
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
SITE_DIRECTORY = SOURCE_DIRECTORY / "site"  # contains the test double for the tensorrt package
_COUNTER_NAMES = "allocations streams graphs graphs_instantiated uploads uploaded_bytes legacy_synchronizations"


class DriverCounters(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_long) for name in _COUNTER_NAMES.split())


def build_test_driver(output_directory, kernel_directory=None):
    """Write libcuda.so.1, with the kernels of the .cu files in `kernel_directory`, which defaults to the package's."""
    files = (kernel_directory or resources.files("trtship.runtime.cuda")).iterdir()
    source = "\n".join(file.read_text() for file in files if file.name.endswith(".cu"))
    names = re.findall(r"__global__ void (?:__\w+\(\w+\)\s+)?(\w+)", source)
    source += f"const KernelEntry kernel_table[] = {{{''.join(f'KERNEL_ENTRY({name}), ' for name in names)}{{}}}};\n"
    kernels, driver = (Path(output_directory, name) for name in ("kernels.o", "driver.o"))
    # With _FORTIFY_SOURCE, longjmp aborts when it switches between the fibers' stacks.
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-U_FORTIFY_SOURCE", "-fPIC", "-c", "-x", "c++"]
    header = SOURCE_DIRECTORY / "cuda_on_cpu.h"
    subprocess.run(["g++", *flags, "-include", header, "-", "-o", kernels], input=source, text=True, check=True)
    subprocess.run(["gcc", "-O2", "-fPIC", "-c", SOURCE_DIRECTORY / "libcuda.c", "-o", driver], check=True)
    link = ["-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic", "-o", Path(output_directory, "libcuda.so.1")]
    subprocess.run(["g++", *link, kernels, driver], check=True)


def install_test_doubles(driver_directory):
    """Load the test driver, and make child processes use it and the TensorRT test double."""
    ctypes.CDLL(f"{driver_directory}/libcuda.so.1")  # later loads of that name find the loaded library
    for variable, directory in (("LD_LIBRARY_PATH", str(driver_directory)), ("PYTHONPATH", str(SITE_DIRECTORY))):
        os.environ[variable] = os.pathsep.join(filter(None, [directory, os.environ.get(variable)]))


def read_counters():
    return DriverCounters.from_buffer_copy(DriverCounters.in_dll(ctypes.CDLL("libcuda.so.1"), "test_counters"))

"""Environment diagnostics: the state of the GPU, the driver and each library, with a remedy for each problem."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path

from trtship.errors import BackendError
from trtship.extras import format_install_command, get_extra_name, get_installed_versions, import_optional
from trtship.runtime.backends.onnxruntime import check_cuda_convolution, has_cuda_provider
from trtship.runtime.backends.openvino import import_openvino
from trtship.runtime.backends.tensorrt_library import RTX, TENSORRT
from trtship.runtime.cpu import describe_cpu
from trtship.runtime.cuda import driver, nms, preprocessor

_NVIDIA_PCI_VENDOR_ID = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"
_IMPORT_TIMEOUT_SECONDS = 120
_FINDING_PREFIX = "trtship-finding "  # distinguishes the subprocess's result from a library's output on stdout
_LIBRARY_PURPOSES = {
    TENSORRT: "the fastest engines, built on the target GPU",
    RTX: "building engines without the target GPU",
    "cuda": "the CUDA preprocessing and NMS kernels",
    "onnxruntime": "export, calibration and inference without TensorRT",
    "openvino": "the fastest CPU inference",
    "torch": "convert, export and bench",
}


class ComponentState(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # an optional component that is not installed
    PROBLEM = "problem"


@dataclass(frozen=True)
class Finding:
    """The result of checking one component. The field names are the keys of `doctor --json`."""

    subject: str
    state: ComponentState
    detail: str
    remedy: str = ""


def check_environment() -> list[Finding]:
    """Check the CPU, the GPU and each library, then that the packages are compatible and a backend is usable."""
    gpu_finding = _check_gpus()
    with ThreadPoolExecutor() as executor:
        library_findings = list(executor.map(_check_library, _LIBRARY_PURPOSES))
    findings = [Finding("CPU", ComponentState.OK, describe_cpu()), gpu_finding, *library_findings]

    def add_problem(subject: str, detail: str, command: str) -> None:
        findings.append(Finding(subject, ComponentState.PROBLEM, detail, f"Run: {command}"))

    usable_libraries = {finding.subject for finding in library_findings if finding.state == ComponentState.OK}
    versions = get_installed_versions()
    if {"onnxruntime", "onnxruntime-gpu"} <= versions.keys():
        command = f"pip uninstall onnxruntime onnxruntime-gpu && {format_install_command('gpu')}"
        add_problem("packages", "onnxruntime and onnxruntime-gpu overwrite each other's files.", command)
    if gpu_finding.state == ComponentState.OK:
        if not usable_libraries & {TENSORRT, RTX} and "onnxruntime-gpu" not in versions:
            add_problem("serving", "No installed backend can use the GPU.", format_install_command("tensorrt"))
    elif not usable_libraries & {"onnxruntime", "openvino"}:
        add_problem("serving", "No installed backend can run a bundle.", format_install_command("openvino"))
    return findings


def _check_gpus() -> Finding:
    if not driver.is_driver_installed():
        if _has_nvidia_pci_device():
            detail = "An NVIDIA GPU is present, but its driver is not installed."
            return Finding("GPU", ComponentState.PROBLEM, detail, driver.DRIVER_REMEDY)
        return Finding("GPU", ComponentState.ABSENT, "No NVIDIA GPU or driver. Inference runs on the CPU.")
    try:
        gpus = [driver.describe_gpu(index) for index in range(driver.get_gpu_count())]
        driver.check_supported(max(gpus, key=lambda gpu: gpu.sm))
    except BackendError as error:
        return Finding("GPU", ComponentState.PROBLEM, error.reason, _get_remedy(error))
    gpu_list = "; ".join(f"{gpu.name}, sm{gpu.sm}, {gpu.memory_bytes / 2**30:.0f} GiB" for gpu in gpus)
    return Finding("GPU", ComponentState.OK, f"{gpu_list}; the driver supports CUDA {driver.get_driver_version()}")


def _get_remedy(error: BackendError) -> str:
    """Return `error.remedy`, or "" if the remedy is to run `trtship doctor` itself."""
    return "" if error.remedy == driver.DOCTOR_REMEDY else error.remedy


def _has_nvidia_pci_device() -> bool:
    return any(
        vendor_path.read_text().strip() == _NVIDIA_PCI_VENDOR_ID
        and vendor_path.with_name("class").read_text().startswith(_DISPLAY_PCI_CLASS)
        for vendor_path in Path("/sys/bus/pci/devices").glob("*/vendor")
    )


def _check_library(name: str) -> Finding:
    """Load the library `name` in a subprocess, because a broken native library can crash the importing process."""
    if find_spec(name) is None:
        remedy = f"Run: {format_install_command(get_extra_name(name))}"
        return Finding(name, ComponentState.ABSENT, f"Needed for {_LIBRARY_PURPOSES[name]}.", remedy)
    command = [sys.executable, "-P", "-m", __name__, name]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=_IMPORT_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        return _create_load_failure(name, f"timed out after {_IMPORT_TIMEOUT_SECONDS} seconds")
    _, prefix, output = process.stdout.rpartition(_FINDING_PREFIX)
    if process.returncode != 0 or not prefix:
        stderr_lines = process.stderr.strip().splitlines()
        return _create_load_failure(name, stderr_lines[-1] if stderr_lines else f"exit status {process.returncode}")
    fields = json.loads(output.partition("\n")[0])
    return Finding(**fields | {"state": ComponentState(fields["state"])})


def _create_load_failure(name: str, reason: str, remedy: str = "") -> Finding:
    remedy = remedy or f"Run: {format_install_command(get_extra_name(name), '--force-reinstall')}"
    return Finding(name, ComponentState.PROBLEM, f"Failed to load: {reason}", remedy)


def _try_library(name: str) -> str:
    """Import the library `name` and run a smoke test. Returns its version and capabilities."""
    if name == "cuda":
        gpu = driver.find_local_gpu()
        sm = max(gpu.sm if gpu else 0, driver.MIN_SM)
        for kernel_file in (preprocessor.KERNEL_FILE, nms.KERNEL_FILE):
            driver.compile_kernels(kernel_file, sm)
        return f"{import_optional('cuda.bindings').__version__}; the kernels compile for sm{sm}"
    module = import_openvino() if name == "openvino" else import_optional(name)
    version: str = module.__version__
    if name == "onnxruntime":
        if has_cuda_provider() and driver.find_local_gpu():
            check_cuda_convolution(0)
        return f"{version}, {'with' if has_cuda_provider() else 'without'} the CUDA execution provider"
    if name == "torch":
        import_optional("timm")  # timm imports torchvision, which fails if it was built for another torch version
        return f"{version}, CUDA {'available' if module.cuda.is_available() else 'not available'}"
    return version


def _print_library_finding(name: str) -> None:
    """Print the finding for the library `name` as JSON. This is the entry point of `_check_library`'s subprocess."""
    try:
        finding = Finding(name, ComponentState.OK, _try_library(name))
    except BackendError as error:
        finding = _create_load_failure(name, error.reason, _get_remedy(error))
    print(_FINDING_PREFIX + json.dumps(asdict(finding)), flush=True)


if __name__ == "__main__":
    _print_library_finding(sys.argv[1])

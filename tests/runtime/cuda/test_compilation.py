import pytest

from trtship.runtime.cuda import nms, preprocessor
from trtship.runtime.cuda.driver import compile_kernels


@pytest.mark.parametrize("sm", [75, 90])
@pytest.mark.parametrize(
    ("filename", "kernels"),
    [
        (
            preprocessor.KERNEL_FILE,
            ["compute_letterbox_taps", "letterbox_image", "compute_resample_taps", "resample_image"],
        ),
        (nms.KERNEL_FILE, ["find_candidates", "decode_and_suppress"]),
    ],
)
def test_compile_kernels_builds_cubin_for_target(filename, kernels, sm):
    cubin = compile_kernels(filename, sm)
    assert cubin.startswith(b"\x7fELF")
    assert f"sm_{sm}".encode() in cubin
    assert all(f".text.{kernel}".encode() in cubin for kernel in kernels)

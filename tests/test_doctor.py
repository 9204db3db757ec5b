"""The findings of `trtship doctor`, with stubs for broken libraries and drivers."""

import json
import os

import pytest

from trtship import doctor
from trtship.doctor import ComponentState
from trtship.errors import UnavailableError


@pytest.fixture
def openvino_stub_path(tmp_path, monkeypatch):
    """A module file that shadows openvino in subprocesses."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "openvino.py"


def test_doctor_reports_broken_library_with_reinstall_command(cli, openvino_stub_path):
    openvino_stub_path.write_text("raise OSError('libtbb.so: no such file')")
    status, stdout, _ = cli("doctor", "--json")
    findings = {finding["subject"]: finding for finding in json.loads(stdout)["findings"]}
    assert status == 1 and [name for name in findings if findings[name]["state"] == "problem"] == ["openvino"]
    assert "libtbb" in findings["openvino"]["detail"]
    assert "--force-reinstall '.[openvino]'" in findings["openvino"]["remedy"]
    assert "kernels compile" in findings["cuda"]["detail"]


def test_check_library_passes_reason_and_remedy_across_the_subprocess(openvino_stub_path):
    openvino_stub_path.write_text(
        "import atexit\n"
        "from trtship.errors import UnavailableError\n"
        "print('import output', end='')\n"
        "atexit.register(print, 'exit output')\n"
        "raise UnavailableError('First. Run: second.\\nThird.', remedy='Upgrade the CPU.')\n"
    )
    assert doctor._check_library("openvino") == doctor.Finding(
        "openvino", ComponentState.PROBLEM, "Failed to load: First. Run: second.\nThird.", "Upgrade the CPU."
    )


def test_check_library_reports_subprocess_exit_without_result(openvino_stub_path):
    openvino_stub_path.write_text("import os; os._exit(0)")
    finding = doctor._check_library("openvino")
    assert (finding.state, finding.detail) == (ComponentState.PROBLEM, "Failed to load: exit status 0")


@pytest.mark.parametrize(("remedy", "expected"), [("Reboot.", "Reboot."), (doctor.driver.DOCTOR_REMEDY, "")])
def test_check_gpus_uses_reason_and_remedy_of_driver_error(monkeypatch, remedy, expected):
    def raise_driver_error():
        raise UnavailableError("First sentence. Second sentence.", remedy=remedy)

    monkeypatch.setattr(doctor.driver, "is_driver_installed", lambda: True)
    monkeypatch.setattr(doctor.driver, "get_gpu_count", raise_driver_error)
    finding = doctor._check_gpus()
    assert (finding.detail, finding.remedy) == ("First sentence. Second sentence.", expected)


def test_doctor_reports_missing_driver_and_missing_backends(cli, monkeypatch):
    monkeypatch.setattr(doctor, "find_spec", lambda _: None)
    monkeypatch.setattr(doctor, "get_installed_versions", dict)
    monkeypatch.setattr(doctor.driver, "is_driver_installed", lambda: False)
    monkeypatch.setattr(doctor, "_has_nvidia_pci_device", lambda: True)
    status, stdout, _ = cli("doctor")
    assert status == 1 and "ubuntu-drivers install" in stdout and "No installed backend can run a bundle" in stdout

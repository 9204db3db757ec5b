"""Install trtship with one extra at a time, and run a smoke test of the feature that the extra enables.

    python -m tests.install_check [EXTRA...]

Each extra is installed in a new virtual environment outside the checkout, from a wheel and then from git HEAD.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.synthetic_images import write_images, write_shape_dataset

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
BUNDLE_PATH = "../old.bundle"
PREDICT_COMMAND = f"trtship predict {BUNDLE_PATH} ../images/000.jpg"
MODEL_ARGUMENTS = "torchvision/squeezenet1_1 --weights ../random.pt --size 64"
SERVE_COMMAND = f"timeout --preserve-status 8 trtship serve {BUNDLE_PATH} --port 0"
# Each entry is a command followed by the substring expected from each run. Every substring except the last is part of
# a suggested pip command, which is executed before the next run.
SMOKE_TESTS = {
    "": [
        (PREDICT_COMMAND, "[cpu]", '"classes"'),
        (SERVE_COMMAND, "[serve]", "Ready."),
        ("trtship export a.pt -o b", "[export]"),
    ],
    "cpu": [(PREDICT_COMMAND, '"classes"')],
    "gpu": [(PREDICT_COMMAND, '"classes"')],
    "openvino": [(PREDICT_COMMAND, '"classes"')],
    "rtx": [
        (f"cp -r {BUNDLE_PATH} b && trtship build b --target rtx2080ti", "Built"),
        ("trtship doctor", "kernels compile"),
    ],
    "tensorrt": [("trtship doctor", "tensorrt      ok")],
    "export": [
        (f"trtship convert {MODEL_ARGUMENTS} -o b --calibration ../images", "[cpu]", "model.int8.onnx"),
        ("trtship bench b --seconds 0.05 --report b.html && cat b.html", "<svg"),
    ],
    "train": [("trtship train resnet18 ../shapes -o a.safetensors --epochs 1 --size 32 && ls", "a.safetensors")],
    "serve": [(SERVE_COMMAND, "[openvino]", "Ready.")],
    "ray": [(f"RAY_ADDRESS=local {PREDICT_COMMAND} --ray", "[cpu]", '"classes"')],
    "heic": [("python -c 'import pi_heif, trtship; print(pi_heif.libheif_version())'", "1.")],
    "pycuda": [("python -c 'import pycuda, trtship; print(pycuda.VERSION_TEXT)'", "20")],
    "all": [("trtship demo", "Serve ")],
}


def run_in_venv(command, directory):
    """Run a shell command with `directory`/venv activated. Returns the exit status and the combined output."""
    process = subprocess.run(
        ["bash", "-c", f"unset PYTHONPATH; . venv/bin/activate; {command}"],
        cwd=directory,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return process.returncode, process.stdout


def check_extra(extra, source_urls, directory):
    """Install `extra` from the wheel URL and then the git URL. Raises AssertionError with the failing output."""
    subprocess.run([sys.executable, "-m", "venv", directory / "venv"], check=True)
    wheel_requirement, git_requirement = (f"'trtship{f'[{extra}]' * bool(extra)} @ {url}'" for url in source_urls)
    status, output = run_in_venv(f"cp ../*.whl . && pip install --quiet {wheel_requirement}", directory)
    assert status == 0, output
    for command, *expected_outputs in SMOKE_TESTS[extra]:
        for index, expected in enumerate(expected_outputs):
            output = run_in_venv(command, directory)[1]
            assert expected in output and "Traceback" not in output, f"{command}\n{output}"
            if index < len(expected_outputs) - 1:
                remedy = next(line for line in output.splitlines() if expected in line).partition("Run: ")[2]
                assert run_in_venv(remedy.partition(" (")[0], directory)[0] == 0, remedy
    reinstall_command = f"pip uninstall --yes trtship && pip install --quiet {git_requirement}"
    output = run_in_venv(f"{reinstall_command} && {command}", directory)[1]
    assert expected in output, f"From git: {command}\n{output}"
    packages = json.loads(run_in_venv("pip list --format json 2>/dev/null", directory)[1])
    assert not {"onnxruntime", "onnxruntime-gpu"} <= {package["name"] for package in packages}


def write_shared_inputs(directory):
    """Write the wheel, the bundle, the images and the checkpoint that the smoke tests use."""
    import torch
    import torchvision

    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    shutil.copytree(ROOT / "tests/bundle/released/0.1.0", directory / "old.bundle")
    write_images(directory / "images", 8)
    write_shape_dataset(directory / "shapes", range(20), boxes=False)
    torch.save(torchvision.models.squeezenet1_1().state_dict(), directory / "random.pt")


def main():
    has_failures = False
    with tempfile.TemporaryDirectory() as temporary_directory:
        shared_directory = Path(temporary_directory)
        write_shared_inputs(shared_directory)
        source_urls = [next(shared_directory.glob("*.whl")).as_uri(), f"git+file://localhost{ROOT}"]
        for extra in sys.argv[1:] or ["", *(name for name in EXTRAS if name != "dev")]:
            with tempfile.TemporaryDirectory(dir=shared_directory) as directory:
                try:
                    check_extra(extra, source_urls, Path(directory))
                    print(f"{extra or 'no extra'}: passed", flush=True)
                except AssertionError as error:
                    has_failures = True
                    print(f"{extra or 'no extra'}: FAILED\n{str(error)[-1500:]}", flush=True)
    sys.exit(has_failures)


if __name__ == "__main__":
    main()

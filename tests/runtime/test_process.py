"""The runtime's effects on the embedding process: memory use, fork safety, signal handling and exit."""

import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
from PIL import Image

import trtship
from tests.synthetic_images import create_scene, encode_image
from trtship.engines.targets import can_build_locally
from trtship.runtime.cuda.driver import get_primary_context

PRELUDE = """
import gc, os, sys, threading, trtship
from benchmarks.soak import read_memory_mib, run_soak_test
from tests.synthetic_images import create_scene, encode_image
bundle, backend = sys.argv[1:3]
load_model = lambda: trtship.load(bundle, backend=backend, device="cpu")
image = encode_image(create_scene(0), "JPEG")
"""

parametrize_backends = pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])


def run_script(script, bundle, backend="onnxruntime", *arguments):
    """Run `script` in a subprocess, and return its stdout split at whitespace. It must exit 0 with empty stderr."""
    command, pipe = [sys.executable, "-c", PRELUDE + script, bundle, backend, *arguments], subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, cwd=Path(__file__).parents[2]
    ) as child:
        try:
            assert (child.wait(120), child.stderr.read()) == (0, "")
        finally:
            child.kill()
        return child.stdout.read().split()


def test_decompression_bomb_is_rejected_before_allocation(classifier_bundle, tmp_path):
    def encode_chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header, rows = struct.pack(">IIBBBBB", 30_000, 30_000, 1, 0, 0, 0, 0), zlib.compress(bytes(30_000 * 3751))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + encode_chunk(b"IHDR", header) + encode_chunk(b"IDAT", rows))
    script = "print(next(load_model().stream(sys.argv[3:])).kind, read_memory_mib('VmHWM'))"
    kind, peak_mib = run_script(script, classifier_bundle, "onnxruntime", tmp_path / "a.png")
    assert kind == "too_large" and float(peak_mib) < 100


def test_concurrent_large_images_do_not_raise_peak_memory(classifier_bundle, tmp_path):
    Image.new("P", (9000, 7000)).save(tmp_path / "a.png", compress_level=1)
    script = """
from concurrent.futures import ThreadPoolExecutor
model = load_model()
model.predict(sys.argv[3])
single_image_peak = read_memory_mib("VmHWM")
assert all(map(len, [*model.stream(sys.argv[3:] * 3), *ThreadPoolExecutor(3).map(model.predict, sys.argv[3:] * 3)]))
print(read_memory_mib("VmHWM") / single_image_peak)
"""
    assert float(*run_script(script, classifier_bundle, "onnxruntime", tmp_path / "a.png")) < 1.3


@parametrize_backends
def test_repeated_calls_and_loads_leak_no_host_resources(classifier_bundle, backend):
    script = """
gc.disable()  # memory must be freed by reference counting alone
with load_model() as model:
    images = [encode_image(create_scene(seed), "JPEG") for seed in range(8)]
    mismatch_count, samples = run_soak_test(model, images, 10_000)
    for _ in range(10_000):
        model.predict(image)
print(mismatch_count, read_memory_mib() - samples[20])
usage = []
for cycle in range(50):
    model = load_model()
    list(model.stream([image] * 4))
    if cycle % 2:  # even cycles rely on the finalizer
        model.close()
    usage.append((read_memory_mib(), len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))))
print(*(final - baseline for final, baseline in zip(usage[-1], usage[9])))
"""
    output = run_script(script, classifier_bundle, backend)
    mismatch_count, call_growth_mib, load_growth_mib, thread_growth, file_growth = map(float, output)
    assert (mismatch_count, file_growth) == (0, 0) and call_growth_mib < 4 and load_growth_mib < 8
    assert thread_growth <= 1  # one thread may still be exiting


@pytest.mark.cuda
def test_repeated_calls_and_loads_leak_no_device_memory(classifier_bundle):
    if not can_build_locally():
        pytest.skip("needs TensorRT")
    context, free_bytes, image = get_primary_context(0), [], encode_image(create_scene(0))
    for call_count in (1, 1000, *[10] * 10):
        with trtship.load(classifier_bundle, backend="tensorrt", precision="fp16") as model, context:
            model.warm_up()
            before = context.get_free_memory()
            assert all(map(len, model.stream([image] * call_count))) and before - context.get_free_memory() < 8 << 20
            free_bytes.append(before)
    assert free_bytes[1] - free_bytes[-1] < 2 << 20


FORK_PRELUDE = """
def call_in_child(call):
    if os.fork() == 0:
        import signal; signal.alarm(30)
        try:
            print(len(call()) > 0, flush=True)
        except trtship.BackendError as error:
            print("fork" in str(error) and "rejected", flush=True)
        sys.exit()
    assert os.wait()[1] == 0
import warnings; warnings.simplefilter("ignore", DeprecationWarning)
"""


@parametrize_backends
def test_fork_works_before_load_and_raises_after_load(detector_bundle, backend):
    script = """
assert threading.active_count() == 1 and not [name for name in sys.modules if name.startswith(("cuda", "tensorrt"))]
assert "libcuda" not in open("/proc/self/maps").read()
load_and_stream = lambda: list(load_model().stream([image] * 100))[-1]
call_in_child(load_and_stream)
model = load_model()
list(model.stream([image] * 100))
call_in_child(lambda: model.predict(image))
call_in_child(lambda: next(model.stream([image])))
next(started_stream := model.stream(iter([image] * 100)))
call_in_child(lambda: list(started_stream))
call_in_child(load_and_stream)
print(len(model.predict(image)) > 0)
"""
    *child_outputs, reloaded_output, parent_output = run_script(FORK_PRELUDE + script, detector_bundle, backend)
    assert child_outputs == ["True", "rejected", "rejected", "rejected"]
    assert reloaded_output in ("True", "rejected") and parent_output == "True"


@parametrize_backends
def test_interpreter_exits_cleanly_with_requests_in_flight(detector_bundle, backend):
    script = """
import itertools
model = load_model()
busy_stream, blocked_stream = model.stream(itertools.repeat(image)), model.stream(itertools.chain([image], sys.stdin))
print(len(next(busy_stream)) == len(next(blocked_stream)))
"""
    assert run_script(script, detector_bundle, backend) == ["True"]


def test_signal_handler_runs_after_closing_models_in_load_order(classifier_bundle):
    script = """
import signal
first_model, second_model = load_model(), load_model()
for model in (first_model, second_model):
    model.close()
    gc.collect()
signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
signal.raise_signal(signal.SIGUSR1)
"""
    assert run_script(script, classifier_bundle, "openvino") == ["handled"]

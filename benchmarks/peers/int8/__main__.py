"""Compare trtship's INT8 calibration with NVIDIA ModelOpt's and ONNX Runtime's: accuracy drop, time and peak memory.

Usage: python -m benchmarks.peers.int8 PEER_PYTHON BUNDLE IMAGES DATASET
Recalibrates BUNDLE with the default options, and prints the rows of a Markdown table.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trtship.bundle import Bundle, InputSpec, Precision, QuantizationTarget, get_model_filename
from trtship.calibration.options import DEFAULT_IMAGE_COUNT
from trtship.runtime.imaging.images import load_rgb_image
from trtship.runtime.imaging.preprocessing import create_input_tensor

PEER_TARGETS = {"modelopt": QuantizationTarget.TENSORRT, "onnxruntime": QuantizationTarget.ONNXRUNTIME}


@dataclass(frozen=True)
class CalibrationCost:
    collection_seconds: float  # of the pass that collects activation ranges
    total_seconds: float
    peak_memory_mib: float


@dataclass(frozen=True)
class CalibratedGraph:
    tool: str
    target: QuantizationTarget
    content: bytes
    image_count: int
    cost: CalibrationCost


def measure_calibration(*command: object) -> CalibrationCost:
    """Run `command` in a subprocess, and exit with its output if it fails.

    A child's `ru_maxrss` starts from its parent's, so call this before loading any model in this process.
    """
    start_time = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.stdout
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return CalibrationCost(parse_collection_seconds(output), time.perf_counter() - start_time, usage.ru_maxrss / 1024)


def parse_collection_seconds(output: str) -> float:
    """Parse the timing line that `Quantizer` logs and quantize_with_peer.py prints."""
    return float(re.findall(r"Collected ranges in ([\d.]+)", output)[0])


def save_inputs(input_spec: InputSpec, image_paths: list[Path], output_path: Path) -> None:
    """Write the preprocessed images to a .npy file, holding one in memory at a time."""
    with output_path.open("wb") as stream:
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(image_paths), 1, *input_spec.shape)}
        np.lib.format.write_array_header_1_0(stream, header)
        stream.writelines(create_input_tensor(load_rgb_image(path), input_spec).tobytes() for path in image_paths)


def print_results(bundle: Bundle, dataset_path: Path, graphs: list[CalibratedGraph]) -> None:
    """Evaluate each graph on the labelled dataset, and print its table row."""
    # These are imported late so that they do not raise the peak memory that `measure_calibration` reports.
    from trtship.evaluation.checks.backends import load_graph_for_check
    from trtship.evaluation.comparison import LabelledReference
    from trtship.evaluation.dataset_loading import read_dataset
    from trtship.evaluation.inference import predict_all
    from trtship.evaluation.scoring import SCORING_OPTIONS
    from trtship.export.prequantized import measure_int8_mac_fraction
    from trtship.graphs.editing import parse_model
    from trtship.runtime.loading import open_model

    spec = bundle.manifest.description
    dataset = read_dataset(dataset_path, spec)
    with open_model(bundle, Precision.FP32, device="cpu", exact=True) as model:
        reference = LabelledReference(dataset, predict_all(model, dataset.images, SCORING_OPTIONS, ""), 0.25)
    print(f"FP32 accuracy: {reference.accuracy:.2f} on {len(dataset.images)} images")
    for graph in graphs:
        with load_graph_for_check(graph.target, graph.content, spec).model as model:
            drop, _ = reference.compare(predict_all(model, dataset.images, SCORING_OPTIONS, ""))
        mac_fraction, cost = measure_int8_mac_fraction(parse_model(graph.content), spec.input_shape), graph.cost
        print(
            f"| {graph.tool} | {graph.target} | {drop.value:z.2f} | {drop.low:z.2f} to {drop.high:z.2f} "
            f"| {mac_fraction:.0%} | {graph.image_count} | {cost.collection_seconds:.1f} | {cost.total_seconds:.0f} "
            f"| {cost.peak_memory_mib:.0f} |",
            flush=True,
        )


def main(peer_python: str, bundle_path: str, image_directory: str, dataset_path: str) -> None:
    cost = measure_calibration(sys.executable, "-m", "trtship", "calibrate", bundle_path, image_directory, "--verbose")
    bundle = Bundle.open(bundle_path)
    record = bundle.read_calibration_record()
    assert record is not None
    graphs = [
        CalibratedGraph("trtship", target, bundle.read(record.graphs[target].file), len(record.images), cost)
        for target in QuantizationTarget
    ]
    image_paths = [Path(image_directory, name) for name in (*record.images, *record.held_out)][:DEFAULT_IMAGE_COUNT]
    peer_script = Path(__file__).with_name("quantize_with_peer.py")
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path, inputs_path, output_path = (
            Path(temporary_directory, name) for name in ("model.onnx", "inputs.npy", "result.onnx")
        )
        model_path.write_bytes(bundle.read(get_model_filename(Precision.FP32)))
        save_inputs(bundle.manifest.description.preprocessing, image_paths, inputs_path)
        for peer, target in PEER_TARGETS.items():
            cost = measure_calibration(peer_python, peer_script, peer, model_path, inputs_path, output_path)
            graphs.append(CalibratedGraph(peer, target, output_path.read_bytes(), len(image_paths), cost))
    print_results(bundle, Path(dataset_path), graphs)


if __name__ == "__main__":
    main(*sys.argv[1:])

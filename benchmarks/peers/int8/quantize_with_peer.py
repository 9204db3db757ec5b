"""Quantize one graph with ModelOpt or ONNX Runtime. This runs in the environment of requirements.txt, without trtship.

Usage: quantize_with_peer.py modelopt|onnxruntime MODEL.onnx INPUTS.npy OUTPUT.onnx
"""

import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.quantization import CalibrationDataReader


class NpyDataReader(CalibrationDataReader):  # type: ignore[misc]
    """Reads preprocessed inputs from a .npy file one at a time, so that they do not add to the peak memory.

    `collection_seconds` is the duration of the first complete pass.
    """

    def __init__(self, path: str) -> None:
        self._path, self._next_index, self._start_time = path, 0, 0.0
        self._input_count = len(np.load(path, mmap_mode="r"))
        self.collection_seconds = 0.0

    def get_first(self) -> dict[str, Any]:
        return self._load_input(0)

    def get_next(self) -> dict[str, Any] | None:
        if self._next_index == 0:
            self._start_time = time.perf_counter()
        if self._next_index == self._input_count:
            self.collection_seconds = self.collection_seconds or time.perf_counter() - self._start_time
            return None
        self._next_index += 1
        return self._load_input(self._next_index - 1)

    def rewind(self) -> None:
        self._next_index = 0

    def _load_input(self, index: int) -> dict[str, Any]:
        return {"images": np.array(np.load(self._path, mmap_mode="r")[index])}


def quantize_with_modelopt(model_path: str, reader: NpyDataReader, output_path: str) -> None:
    """Use ModelOpt's defaults: entropy calibration, with the unquantized nodes in FP16."""
    from modelopt.onnx.quantization import quantize

    shape = "x".join(map(str, reader.get_first()["images"].shape))
    quantize(
        model_path,
        calibration_data_reader=reader,
        calibration_eps=["cpu"],
        calibration_shapes=f"images:{shape}",
        output_path=output_path,
    )


def quantize_with_onnxruntime(model_path: str, reader: NpyDataReader, output_path: str) -> None:
    """Use ONNX Runtime's default MinMax calibration, with the pre-processing and per-channel weights it recommends."""
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    preprocessed_path = str(Path(output_path).with_suffix(".prepared.onnx"))
    quant_pre_process(model_path, preprocessed_path, skip_symbolic_shape=True)
    quantize_static(preprocessed_path, output_path, reader, per_channel=True, activation_type=QuantType.QUInt8)


def main(peer: str, model_path: str, inputs_path: str, output_path: str) -> None:
    reader = NpyDataReader(inputs_path)
    {"modelopt": quantize_with_modelopt, "onnxruntime": quantize_with_onnxruntime}[peer](
        model_path, reader, output_path
    )
    print(f"Collected ranges in {reader.collection_seconds:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Estimate the activation bytes that an engine reads and writes per image, from TensorRT-RTX's build log.

    python -m benchmarks.engine_traffic [--target sm75] BUNDLE...

It needs no GPU. The estimate ignores caches and weights. It is a proxy for the cost of a memory-bound network, not a
latency.
"""

import argparse
import logging
import math
import re
from logging.handlers import BufferingHandler
from typing import NamedTuple

from trtship.bundle import Bundle, Engine, Precision
from trtship.engines.builder import list_source_graphs
from trtship.engines.compiler import compile_engine
from trtship.engines.targets import DEFAULT_MAX_BATCH, BuildConfig, parse_target
from trtship.runtime.backends.tensorrt_library import RTX, VERBOSE, load_library

_KERNEL_PATTERN = re.compile(
    r"^Name: .*?, LayerType: \w+, Inputs: (.*), Constants: .*, Outputs: (.*), TacticName", re.MULTILINE
)
_TENSOR_PATTERN = re.compile(r"Dimensions: \[([-\d,]+)\].*?Datatype: (\w+)")
_ITEM_SIZES = {"Bool": 1, "Int8": 1, "UInt8": 1, "Half": 2, "Float": 4, "Int32": 4, "Int64": 8}


class MemoryTraffic(NamedTuple):
    megabytes: float
    kernel_count: int


def measure_traffic(bundle: Bundle, filename: str, precision: Precision, sm: int) -> MemoryTraffic:
    """Build the graph `filename`, and sum its kernels' input and output bytes. Batch size 1 makes all shapes static."""
    logger, handler = logging.getLogger("trtship"), BufferingHandler(capacity=1 << 30)
    previous_level, engine = logger.level, Engine(precision, RTX, load_library(RTX).version, sm, max_batch=1)
    logger.setLevel(VERBOSE)
    logger.addHandler(handler)
    try:
        compile_engine(
            bundle.read(filename), filename, bundle.manifest.get_bindings(filename), engine, lambda **_: None
        )
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)
    build_log = "\n".join(record.getMessage() for record in handler.buffer)
    kernel_bytes = [
        sum(
            abs(math.prod(map(int, shape.split(",")))) * _ITEM_SIZES[dtype]
            for shape, dtype in _TENSOR_PATTERN.findall(tensors)
        )
        for tensors in map("".join, _KERNEL_PATTERN.findall(build_log))
    ]
    if not any(kernel_bytes):
        raise RuntimeError(f"The build log of {filename} lists no kernel tensors. Check the TensorRT-RTX version.")
    return MemoryTraffic(sum(kernel_bytes) / 1e6, sum(map(bool, kernel_bytes)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundles", nargs="+", type=Bundle.open)
    parser.add_argument("--target", type=parse_target, default=75)
    parser.add_argument("--precision", type=Precision, default=Precision.FP16)
    arguments = parser.parse_args()
    config = BuildConfig(RTX, arguments.target, DEFAULT_MAX_BATCH, float32_io=False, local=False)
    print(f"| Bundle | Graph | MB per image on sm{config.sm} | Kernels |\n|---|---|---:|---:|")
    for bundle in arguments.bundles:
        for filename in list_source_graphs(bundle, arguments.precision, config):
            traffic = measure_traffic(bundle, filename, arguments.precision, config.sm)
            print(f"| {bundle.path.stem} | `{filename}` | {traffic.megabytes:.1f} | {traffic.kernel_count} |")


if __name__ == "__main__":
    main()

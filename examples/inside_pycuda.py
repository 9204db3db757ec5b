"""trtship inside a PyCUDA program: a kernel brightens a frame on the GPU, and the model reads it without a copy.

python examples/inside_pycuda.py fire.bundle photo.jpg
"""

import json
import sys
from pathlib import Path

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401 - the primary context, which trtship uses; autoinit creates another
from pycuda import gpuarray
from pycuda.compiler import SourceModule

import trtship
from trtship.runtime import decode_image

_KERNEL = """
__global__ void brighten(unsigned char* bytes, int count) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) bytes[index] = min(bytes[index] + 20, 255);
}
"""
_BLOCK_SIZE = 256


def main(bundle: str, image_path: str) -> None:
    brighten = SourceModule(_KERNEL).get_function("brighten")
    frame = gpuarray.to_gpu(decode_image(Path(image_path).read_bytes()))
    with trtship.load(bundle, backend="tensorrt") as model:
        brighten(
            frame.gpudata, np.int32(frame.size), block=(_BLOCK_SIZE, 1, 1), grid=(frame.size // _BLOCK_SIZE + 1, 1)
        )
        # predict synchronizes the default stream. Synchronize a non-blocking stream before calling it.
        print(json.dumps(model.predict(frame).to_dict()))


if __name__ == "__main__":
    main(*sys.argv[1:])

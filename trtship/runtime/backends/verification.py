"""Verifying an engine, on the GPU that will run it, against the bundle's reference outputs.

The accuracy checks simulate FP32 accumulation on the CPU, which TensorRT's kernels do not guarantee.
"""

import logging
import math
from functools import partial

from trtship.bundle import Bundle, Engine, Precision, get_model_filename
from trtship.bundle.manifest import REFERENCE_FILE, Verification
from trtship.errors import UnavailableError
from trtship.runtime.cache import CacheFile
from trtship.runtime.cuda.driver import describe_gpu
from trtship.runtime.cuda.pipeline import CudaPipeline
from trtship.runtime.imaging.images import Pixels
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.parity import TOLERANCE
from trtship.runtime.pipelines.interface import PreprocessedImage
from trtship.runtime.reference import ReferenceOutputs
from trtship.types import Float32Array

log = logging.getLogger(__name__)


def verify_engine(pipeline: CudaPipeline, bundle: Bundle, engine: Engine, gpu: int) -> Verification | None:
    """Run both optimization profiles. Raises UnavailableError if either exceeds the graph's error limit.

    Returns None for a bundle without reference outputs, such as one of format version 1.
    """
    manifest = bundle.manifest
    if REFERENCE_FILE not in manifest.files:
        log.warning("%s has no reference outputs, so %s is not verified. Convert it again.", bundle.path, engine.file)
        return None
    spec, reference = manifest.description, ReferenceOutputs.from_bytes(bundle.read(REFERENCE_FILE))
    limit = manifest.files[get_model_filename(engine.precision)].error_limit or TOLERANCE[engine.precision]

    def run_network(batch_size: int, images: Pixels) -> list[Float32Array]:
        batch = [PreprocessedImage(image, create_identity_transform(spec.preprocessing)) for image in images]
        return pipeline.compute_raw_outputs(batch, batch_size)

    error = max(reference.compute_error(partial(run_network, size), spec, size) for size in {1, engine.max_batch})
    hardware = describe_gpu(gpu).name
    if error > limit or math.isinf(error):
        alternative = "Use fp16" if engine.precision == Precision.INT8 else "Build another precision (--precision fp32)"
        raise UnavailableError(
            f"On the {hardware}, {engine.file} differs from the reference outputs by {error:.1%}; the limit is "
            f"{limit:.1%}.",
            remedy=f"{alternative}, or use another TensorRT version.",
        )
    return Verification(hardware, round(error, 6))


def ensure_verified(pipeline: CudaPipeline, bundle: Bundle, engine: Engine, gpu: int) -> None:
    """`verify_engine`, unless the manifest or the cache records that this plan passed on this GPU model."""
    record, hardware = bundle.manifest.files[engine.file], describe_gpu(gpu).name
    if REFERENCE_FILE not in bundle.manifest.files or (
        record.verification and record.verification.hardware == hardware
    ):
        return
    cache_file = CacheFile.from_key((record.sha256 + hardware).encode(), ".verified")
    if not cache_file.read():
        verify_engine(pipeline, bundle, engine, gpu)
        cache_file.write(b"passed")

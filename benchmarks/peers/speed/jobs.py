"""Preparing the inputs that every runner shares: the image sets and the ONNX exports."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from PIL import Image
from torch import nn

from benchmarks.peers.speed.standard_export import export_standard_onnx
from benchmarks.peers.speed.worker import SOURCE_IMAGE_SET, PeerJob
from trtship.batch.directories import list_images
from trtship.bundle import Bundle, Task
from trtship.bundle.input_spec import to_height_width
from trtship.export.source_model import load_source_model
from trtship.runtime.cpu import describe_cpu
from trtship.runtime.cuda.driver import find_local_gpu
from trtship.runtime.imaging.images import decode_image

MOSAICS = {"1920x1080": 32, "4032x3024": 16}  # the image count of each mosaic set, by WIDTHxHEIGHT
NO_TELEMETRY_ENVIRONMENT = {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "ORT_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
}

_MAX_SOURCE_IMAGES = 96


def prepare_job(bundle_path: str, image_directory: Path, output_directory: str) -> tuple[PeerJob, nn.Module]:
    """Write job.json, the image sets and the exports, and print the hardware. Returns the job and the source model."""
    bundle, gpu = Bundle.open(bundle_path), find_local_gpu()
    spec, module = bundle.manifest.description, load_source_model(bundle, None, None).module
    print(f"{describe_cpu()}, {gpu.name if gpu else 'no GPU'}\n")
    job = PeerJob(
        bundle=bundle_path,
        directory=output_directory,
        gpu=bool(gpu),
        is_detector=spec.task == Task.DETECT,
        height=spec.preprocessing.height,
        width=spec.preprocessing.width,
        resize_to=min(to_height_width(spec.preprocessing.resize_to)),
        labels=list(spec.labels),
    )
    job.get_path("job.json").write_text(json.dumps(asdict(job)))
    _write_image_sets(image_directory, job)
    export_standard_onnx(module, spec, Path(output_directory))
    return job, module


def _write_image_sets(image_directory: Path, job: PeerJob) -> None:
    """The large images are mosaics of the source images, because an upscaled image decodes unrealistically fast."""
    paths = list_images(image_directory)
    for set_name in (SOURCE_IMAGE_SET, *MOSAICS):
        job.get_path(set_name).mkdir()
    for index, path in enumerate(paths[:: max(len(paths) // _MAX_SOURCE_IMAGES, 1)][:_MAX_SOURCE_IMAGES]):
        (job.get_path(SOURCE_IMAGE_SET) / f"{index:05}").symlink_to(path.resolve())
    tiles = (Image.fromarray(decode_image(path.read_bytes())) for path in itertools.cycle(paths))
    for set_name, image_count in MOSAICS.items():
        width, height = map(int, set_name.split("x"))
        for index in range(image_count):
            _create_mosaic(tiles, width, height).save(job.get_path(set_name) / f"{index:05}", "JPEG", quality=90)


def _create_mosaic(tiles: Iterator[Image.Image], width: int, height: int) -> Image.Image:
    mosaic, top = Image.new("RGB", (width, height)), 0
    while top < height:
        left, tile_heights = 0, []
        while left < width:
            mosaic.paste(tile := next(tiles), (left, top))
            left += tile.width
            tile_heights.append(tile.height)
        top += min(tile_heights)
    return mosaic

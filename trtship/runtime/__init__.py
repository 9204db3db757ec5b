"""The inference runtime that an application embeds. It never imports PyTorch."""

from trtship.runtime.imaging.images import decode_image
from trtship.runtime.loading import load
from trtship.runtime.model import Model
from trtship.runtime.pipelines.cascade import Screen
from trtship.runtime.postprocess.nms import nms
from trtship.runtime.results import Classes, Detections, Failure, Tensors

__all__ = [
    "Classes",
    "Detections",
    "Failure",
    "Model",
    "Screen",
    "Tensors",
    "decode_image",
    "load",
    "nms",
]

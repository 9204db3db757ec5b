"""Converting the input of an ONNX graph to that of a bundle's graphs: float32 NCHW, with 1 or 3 channels."""

from trtship.export.sources.onnx_input.adaptation import adapt_image_input, prepare_image_input
from trtship.export.sources.onnx_input.form import ImageInputForm

__all__ = ["ImageInputForm", "adapt_image_input", "prepare_image_input"]

"""The preprocessing and post-processing models of an ensemble, for Triton's Python backend.

The `model.py` files in existing repositories import `Preprocess` and `Postprocess` from this module by name.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from trtship.bundle.input_spec import INPUT_NAME
from trtship.errors import BackendError, ImageError, OptionError, TrtshipError
from trtship.runtime.imaging.decoding import preprocess_with_transform
from trtship.runtime.imaging.preprocessing import ResizeTransform, normalize_pixels
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import Failure
from trtship.serving.parameters import parse_inference_parameters
from trtship.serving.tensors import IMAGE_INPUT, list_result_tensors
from trtship.serving.triton.configs import NETWORK_OUTPUT_PREFIX, STEP_CONFIG_FILE, TRANSFORM_TENSOR_NAME, StepConfig

ArraysByTensorName = dict[str, NDArray[Any]]


class _EnsembleStep(ABC):
    """Implements Triton's `TritonPythonModel` interface. Each model instance runs in its own process."""

    def initialize(self, arguments: dict[str, str]) -> None:
        # Only a pybind11 that predates NumPy 2 embeds this module name. With NumPy 2, it fills each tensor with its
        # first element.
        if not np.__version__.startswith("1.") and b"numpy.core.multiarray" in Path("/proc/self/exe").read_bytes():
            raise BackendError(
                f"This Triton release silently corrupts NumPy 2 arrays, and NumPy is {np.__version__}.",
                remedy="Use Triton 25.01 or later.",
            )
        config_path = Path(arguments["model_repository"], arguments["model_version"], STEP_CONFIG_FILE)
        self.config = msgspec.json.decode(config_path.read_bytes(), type=StepConfig)

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._handle_request(request) for request in requests]

    @abstractmethod
    def compute_outputs(self, inputs: ArraysByTensorName, parameters: dict[str, Any]) -> ArraysByTensorName:
        """Process one request. A TrtshipError becomes that request's error response."""

    def _handle_request(self, request: Any) -> Any:
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        try:
            outputs = self.compute_outputs(inputs, json.loads(request.parameters() or "{}"))
        except TrtshipError as error:
            code = triton.TritonError.INTERNAL if isinstance(error, BackendError) else triton.TritonError.INVALID_ARG
            return triton.InferenceResponse(error=triton.TritonError(str(error), code))
        return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])


class Preprocess(_EnsembleStep):
    """Converts encoded images to the network's input tensor, and one `ResizeTransform` per image."""

    def compute_outputs(self, inputs: ArraysByTensorName, parameters: dict[str, Any]) -> ArraysByTensorName:
        images, input_spec, max_batch = inputs[IMAGE_INPUT.name], self.config.spec.preprocessing, self.config.max_batch
        if not 1 <= len(images) <= max_batch:
            raise OptionError(
                f"A request must have from 1 to {max_batch} images, got {len(images)}.",
                remedy="Split a larger batch into several requests.",
            )
        preprocessed = []
        for index, image in enumerate(images):
            try:
                preprocessed.append(preprocess_with_transform(image, input_spec, exact=self.config.exact))
            except ImageError as error:
                raise ImageError(error.kind, Failure.from_error(error).format_with_index(index)) from None
        return {
            INPUT_NAME: normalize_pixels(np.stack([pixels for pixels, _ in preprocessed]), input_spec),
            TRANSFORM_TENSOR_NAME: np.array([transform for _, transform in preprocessed], np.int32),
        }


class Postprocess(_EnsembleStep):
    """Converts the network's outputs to result tensors. Request parameters override the default options."""

    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        self._postprocessor = Postprocessor(self.config.spec)
        self._result_tensors = list_result_tensors(self.config.spec)

    def compute_outputs(self, inputs: ArraysByTensorName, parameters: dict[str, Any]) -> ArraysByTensorName:
        options = replace(self.config.options, **parse_inference_parameters(parameters))
        network_outputs = [inputs[NETWORK_OUTPUT_PREFIX + name] for name in self.config.spec.outputs]
        results = [
            self._postprocessor([output[index] for output in network_outputs], ResizeTransform(*transform), options)
            for index, transform in enumerate(inputs[TRANSFORM_TENSOR_NAME].tolist())
        ]
        return {tensor.name: tensor.stack_results(results) for tensor in self._result_tensors}

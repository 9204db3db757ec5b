"""The eager PyTorch baseline, with torchvision's transforms and NMS.

It shares only image decoding and resize geometry with the runtime, so it also serves as an independent reference for
the runtime's preprocessing and post-processing.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import InterpolationMode, functional

from trtship.benchmarks.runners import StageCalls, TimedCall
from trtship.benchmarks.tasks import TASKS
from trtship.bundle import InputSpec, ModelSpec, Precision, Resize
from trtship.errors import ImageError
from trtship.export.tracing import extract_tensors
from trtship.runtime.imaging.images import ImageInput, RgbImage, get_image_size, load_rgb_image, to_pil_image
from trtship.runtime.imaging.preprocessing import ResizeTransform, compute_resize_transform
from trtship.runtime.model import OptionOverrides
from trtship.runtime.results import Failure, PredictOptions, Result

TORCH_DTYPES = {Precision.FP32: torch.float32, Precision.FP16: torch.float16}


class EagerRunner:
    """The `BenchmarkRunner` of a PyTorch module. The module is copied unless it runs in FP32 on the CPU."""

    def __init__(
        self, module: nn.Module, spec: ModelSpec, precision: Precision = Precision.FP32, device: str = "cpu"
    ) -> None:
        self._spec, self._input_spec, self._task = spec, spec.preprocessing, TASKS[spec.task]
        self._device, self._dtype = torch.device(device), TORCH_DTYPES[precision]
        needs_copy = precision != Precision.FP32 or device != "cpu"
        self.module = copy.deepcopy(module).to(self._device, self._dtype) if needs_copy else module
        mean, std = self._input_spec.mean, self._input_spec.std
        self._mean, self._std = (torch.tensor(values, device=device)[:, None, None] for values in (mean, std))
        self._needs_normalization = needs_normalization(self._input_spec)

    def predict_batch(self, images: Iterable[ImageInput], **options: Unpack[OptionOverrides]) -> list[Result]:
        return self.predict_resized(*self.resize_images(images), replace(PredictOptions(), **options))

    def resize_images(self, images: Iterable[ImageInput]) -> tuple[Tensor, list[ResizeTransform]]:
        """Decode and resize `images` to one uint8 NHWC batch. This is the work of a DataLoader worker."""
        decoded = [load_rgb_image(image) for image in images]
        transforms = [compute_resize_transform(*get_image_size(image), self._input_spec) for image in decoded]
        return torch.from_numpy(np.stack(list(map(self._resize_image, decoded, transforms)))), transforms

    @torch.inference_mode()
    def predict_resized(
        self, pixels: Tensor, transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Result]:
        """Normalize the output of `resize_images`, run the module, and post-process its outputs."""
        outputs = extract_tensors(self.module(self._normalize_batch(pixels)))
        # The module may have extra or missing unit axes, and trailing outputs that the model spec does not use.
        shapes = self._spec.outputs.values()
        outputs = [output.reshape(len(pixels), *shape) for output, shape in zip(outputs, shapes, strict=False)]
        return self._task.postprocess_outputs(outputs, self._spec, transforms, options)

    def stream(self, images: Iterable[ImageInput], **options: Unpack[OptionOverrides]) -> Iterator[Result | Failure]:
        for image in images:
            try:
                yield self.predict_batch([image], **options)[0]
            except ImageError as error:
                yield Failure(error.kind, error.message)

    def warm_up(self) -> None:
        """Eager execution compiles nothing."""

    def bind_network(self, images: Sequence[ImageInput]) -> TimedCall:
        batch = self._normalize_batch(self.resize_images(images)[0])

        @torch.inference_mode()
        def run_network() -> None:
            self.module(batch)
            if batch.is_cuda:
                torch.cuda.synchronize(self._device)

        return run_network

    def bind_stages(self, image: bytes) -> StageCalls:
        decode = partial(load_rgb_image, image)
        resize = partial(self.resize_images, [decode()])
        run_inference = partial(self.predict_resized, *resize(), PredictOptions())
        return StageCalls(decode, resize, self.bind_network([image]), run_inference)

    def close(self) -> None:
        del self.module

    def _normalize_batch(self, pixels: Tensor) -> Tensor:
        batch = pixels.to(self._device, non_blocking=True).permute(0, 3, 1, 2).contiguous().float().div_(255)
        return (batch.sub_(self._mean).div_(self._std) if self._needs_normalization else batch).to(self._dtype)

    def _resize_image(self, image: RgbImage, transform: ResizeTransform) -> np.ndarray:
        input_spec = self._input_spec
        if input_spec.channels == 1:
            image = functional.to_grayscale(to_pil_image(image))
        resize = self._create_letterbox if input_spec.resize == Resize.LETTERBOX else self._resize_and_crop
        pixels = np.atleast_3d(resize(image, transform))
        return pixels[..., ::-1] if input_spec.is_bgr else pixels

    def _resize_and_crop(self, image: RgbImage, transform: ResizeTransform) -> np.ndarray:
        input_spec, resized_shape = self._input_spec, [transform.resized_height, transform.resized_width]
        resized = functional.resize(to_pil_image(image), resized_shape, InterpolationMode(input_spec.interpolation))
        return np.asarray(functional.center_crop(resized, [input_spec.height, input_spec.width]))

    def _create_letterbox(self, image: RgbImage, transform: ResizeTransform) -> np.ndarray:
        input_spec = self._input_spec
        resized = cv2.resize(np.asarray(image), (transform.resized_width, transform.resized_height))
        bottom = input_spec.height - transform.top - transform.resized_height
        right = input_spec.width - transform.left - transform.resized_width
        fill = (input_spec.pad_value,) * input_spec.channels
        return cv2.copyMakeBorder(
            resized, transform.top, bottom, transform.left, right, cv2.BORDER_CONSTANT, value=fill
        )


def needs_normalization(input_spec: InputSpec) -> bool:
    """Whether `(x - mean) / std` differs from the identity."""
    return any(input_spec.mean) or any(std != 1 for std in input_spec.std)

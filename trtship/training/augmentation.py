"""Geometric and photometric augmentations. All randomness comes from the `rng` argument, so a run is reproducible."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from trtship.bundle import InputSpec
from trtship.runtime.imaging.images import Pixels
from trtship.training.hyperparameters import Hyperparameters
from trtship.types import Float64Array

_BLUR_RADIUS_DIVISOR = 60  # the maximum motion blur radius is the image size divided by this
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601


def create_translation_matrix(offset: Float64Array) -> Float64Array:
    """Return the 3x3 matrix that translates by `offset`, which is (x, y)."""
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]], np.float64)


def sample_rotation_matrix(hyperparameters: Hyperparameters, rng: Generator) -> Float64Array:
    """Return the 3x3 matrix of a random horizontal flip and rotation about the origin."""
    angle = math.radians(hyperparameters.rotation * rng.uniform(-1, 1))
    cos, sin, flip_sign = math.cos(angle), math.sin(angle), -1 if rng.random() < hyperparameters.flip else 1
    return np.array([[flip_sign * cos, -sin, 0], [flip_sign * sin, cos, 0], [0, 0, 1]])


def warp_image(pixels: Pixels, matrix: Float64Array, input_spec: InputSpec) -> Pixels:
    """Apply the homography `matrix`, and return an image of `input_spec.image_shape` padded with `pad_value`."""
    # Box coordinates have their origin at a pixel's corner, and OpenCV's at its centre.
    half_pixel = np.array([0.5, 0.5])
    matrix = create_translation_matrix(-half_pixel) @ matrix @ create_translation_matrix(half_pixel)
    border_value = (input_spec.pad_value,) * input_spec.channels
    return np.asarray(
        cv2.warpPerspective(pixels, matrix, (input_spec.width, input_spec.height), borderValue=border_value)
    )


def jitter_hue_saturation(pixels: Pixels, hyperparameters: Hyperparameters, rng: Generator) -> Pixels:
    hue, saturation = rng.uniform(-1, 1, 2) * (hyperparameters.hue, hyperparameters.saturation)
    values = np.arange(256)
    lut = np.dstack([np.round(values + 180 * hue) % 180, (values * (1 + saturation)).clip(0, 255), values])
    hsv = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), lut.astype(np.uint8))
    return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def jitter_brightness_contrast(pixels: Pixels, hyperparameters: Hyperparameters, rng: Generator) -> Pixels:
    brightness, contrast = 1 + rng.uniform(-1, 1, 2) * (hyperparameters.brightness, hyperparameters.contrast)
    mean_luma = _LUMA_WEIGHTS @ cv2.mean(pixels)[:3]
    lut = brightness * (mean_luma + contrast * (np.arange(256) - mean_luma))
    return np.asarray(cv2.LUT(pixels, lut.round().clip(0, 255).astype(np.uint8)))


def apply_motion_blur(pixels: Pixels, rng: Generator) -> Pixels:
    """Blur along a line of random length and angle. The kernel is symmetric, so boxes do not shift."""
    radius = int(rng.integers(1, max(2, min(pixels.shape[:2]) // _BLUR_RADIUS_DIVISOR), endpoint=True))
    angle = rng.random() * np.pi
    x, y = round(radius * math.cos(angle)), round(radius * math.sin(angle))
    kernel = np.zeros((2 * radius + 1,) * 2, np.float32)
    cv2.line(kernel, (radius - x, radius - y), (radius + x, radius + y), (1,))
    kernel += kernel[::-1, ::-1]
    return np.asarray(cv2.filter2D(pixels, -1, kernel / kernel.sum()))

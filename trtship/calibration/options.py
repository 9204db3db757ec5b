"""Calibration options. This module imports no numerical libraries, so the CLI can load it at startup."""

from enum import StrEnum

DEFAULT_IMAGE_COUNT = 256
MAX_IMAGE_COUNT = 16_384


class Method(StrEnum):
    """The calibration method, which selects each activation's quantization range from its histogram."""

    AUTO = "auto"  # MSE, with the clipping error weighted by its measured effect on the model's outputs
    MSE = "mse"  # minimize the mean squared error of rounding and clipping together
    ENTROPY = "entropy"  # minimize the KL divergence between the float and the quantized distributions
    PERCENTILE = "percentile"  # clip at the 99.99th percentile of the absolute values
    MAX = "max"  # cover every observed value

"""The accuracy drop, time and memory of INT8 calibration, compared with other quantization tools."""

"""Exporting PyTorch and ONNX models to bundles.

This module imports nothing, because the CLI and calibration use `options`, `samples` and `engine_graphs` without
loading PyTorch.
"""

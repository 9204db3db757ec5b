"""Runs every architecture in the docs through export, FP16 conversion, INT8 calibration and an engine build."""

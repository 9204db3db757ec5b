"""ONNX graph passes, execution and comparison, shared by export, calibration and evaluation."""

"""Building and verifying TensorRT engines. This package imports neither PyTorch nor the onnx package."""

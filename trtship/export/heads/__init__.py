"""Head detection in ONNX graphs: one module for each head family, registered in `registry.HEAD_FAMILIES`."""

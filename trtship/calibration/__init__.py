"""INT8 calibration: converting an FP32 graph and a set of images into one Q/DQ graph per backend."""

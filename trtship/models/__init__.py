"""The PyTorch architectures that trtship trains, and the YOLOv5 modules that checkpoints are unpickled into."""

"""Latency, throughput, memory and accuracy of each backend and precision, compared with eager PyTorch."""

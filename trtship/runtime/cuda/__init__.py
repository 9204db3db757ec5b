"""The GPU pipeline: preprocessing, the network and post-processing, launched as one CUDA graph."""

"""Triton Inference Server ensembles: the repository that `trtship triton` writes, and its Python models."""

"""Serving a bundle over HTTP, in Triton Inference Server, or on Ray. Each subpackage wraps `trtship.runtime`."""

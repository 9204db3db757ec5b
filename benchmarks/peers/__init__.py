"""Benchmarks that compare trtship with other tools. They are not installed with trtship."""

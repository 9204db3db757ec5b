"""Benchmarks and hardware checks. They are not tests, and are not installed."""

"""Accuracy checks: each precision against the accuracy budget, on each backend."""

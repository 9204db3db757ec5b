"""Accuracy metrics, label-free estimates and their confidence intervals."""

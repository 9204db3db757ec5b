"""Labelled datasets, accuracy metrics, accuracy checks, and the comparison of two models' outputs."""

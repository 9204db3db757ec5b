"""Giving a dynamic batch axis to a graph that has a static batch size in its nodes."""

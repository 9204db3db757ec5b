"""Determining the preprocessing of a model from the export options, its source and evidence in the model."""

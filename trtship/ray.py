"""Batch inference with a bundle in a Ray Data pipeline."""

from trtship.extras import translate_import_errors

with translate_import_errors():
    from trtship.serving.ray.predictor import Predictor, share
    from trtship.serving.ray.reading import read_pictures

__all__ = ["Predictor", "read_pictures", "share"]

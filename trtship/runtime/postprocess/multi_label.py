"""Post-processing for multi-label classifiers, which have an independent sigmoid for each class."""

import numpy as np

from trtship.runtime.postprocess.classification import ClassificationPostprocessor
from trtship.runtime.postprocess.scores import sigmoid
from trtship.runtime.results import PredictOptions
from trtship.types import Float32Array


class MultiLabelPostprocessor(ClassificationPostprocessor):
    _logit_activation = staticmethod(sigmoid)

    def _count_reported_classes(self, probabilities: Float32Array, options: PredictOptions) -> list[int]:
        """Every class whose probability exceeds `options.confidence`, and at least `options.top_k`."""
        min_count = min(options.top_k, probabilities.shape[1])
        counts: list[int] = np.maximum((probabilities > options.confidence).sum(axis=1), min_count).tolist()
        return counts

"""Post-processing for classifiers: probabilities and top-k, as array operations over the batch."""

from collections.abc import Sequence

import numpy as np

from trtship.bundle import ModelSpec
from trtship.errors import NonFiniteError
from trtship.runtime.imaging.preprocessing import ResizeTransform, Shape
from trtship.runtime.postprocess.interface import TaskPostprocessor
from trtship.runtime.postprocess.scores import MAX_ARGMAX_PASSES, select_top_k, softmax
from trtship.runtime.results import Classes, Outcome, PredictOptions
from trtship.types import Float32Array


class ClassificationPostprocessor(TaskPostprocessor):
    result_type = Classes
    _logit_activation = staticmethod(softmax)

    def __init__(self, spec: ModelSpec, input_shape: Shape | None) -> None:
        super().__init__(spec, input_shape)
        self._activation = None if spec.probabilities else self._logit_activation
        self._max_scalar_top_k = min(MAX_ARGMAX_PASSES, len(spec.labels))

    def process_batch(
        self, outputs: Sequence[Float32Array], transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Outcome]:
        scores = outputs[0]
        if len(scores) == 1 and self._activation is softmax and options.top_k <= self._max_scalar_top_k:
            return [self._classify_image(scores[0], options.top_k)]
        is_finite = np.isfinite(scores).all(axis=1).tolist()
        if not all(is_finite):
            scores = np.nan_to_num(scores, posinf=0, neginf=0)
        probabilities = self._activation(scores) if self._activation else scores
        class_counts = self._count_reported_classes(probabilities, options)
        class_ids = select_top_k(scores, max(class_counts))
        return [
            Classes(probabilities[index][top_ids := class_ids[index, :class_count]], top_ids, self._labels)
            if is_finite[index]
            else NonFiniteError()
            for index, class_count in enumerate(class_counts)
        ]

    @staticmethod
    def get_min_output_norm(spec: ModelSpec) -> float:
        """With few classes, all logits can be near 0, which would inflate the relative error."""
        return TaskPostprocessor.get_min_output_norm(spec) if spec.probabilities else 1

    def _count_reported_classes(self, probabilities: Float32Array, options: PredictOptions) -> list[int]:
        return [options.top_k] * len(probabilities)

    def _classify_image(self, logits: Float32Array, top_k: int) -> Outcome:
        """The fast path of `process_batch` for batch size 1: scalar indexing avoids most NumPy dispatches."""
        remaining, indices = logits.copy(), []
        for _ in range(top_k):
            indices.append(index := remaining.argmax())
            remaining[index] = -np.inf
        max_logit = logits[indices[0]]
        if not -np.inf < logits[logits.argmin()] <= max_logit < np.inf:  # argmax and argmin find any NaN
            return NonFiniteError()
        exponentials, class_ids = np.exp(logits - max_logit), np.array(indices)
        return Classes(exponentials[class_ids] / np.add.reduce(exponentials), class_ids, self._labels)

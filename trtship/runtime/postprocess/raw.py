"""Post-processing for a model whose outputs the runtime does not interpret."""

import math
from collections.abc import Sequence

import numpy as np

from trtship.bundle import ModelSpec
from trtship.errors import NonFiniteError
from trtship.runtime.imaging.preprocessing import ResizeTransform
from trtship.runtime.postprocess.interface import Alignment, TaskPostprocessor
from trtship.runtime.postprocess.row_matching import MAX_SORTED_ROWS, RowTable, align_rows, is_sorted_descending
from trtship.runtime.results import Outcome, PredictOptions, Tensors
from trtship.types import Float32Array

_MIN_SORTED_ROWS = 8  # fewer values are too often in order by chance


class RawPostprocessor(TaskPostprocessor):
    result_type = Tensors

    def process_batch(
        self, outputs: Sequence[Float32Array], transforms: Sequence[ResizeTransform], options: PredictOptions
    ) -> list[Outcome]:
        return [
            Tensors(tuple(map(np.array, tensors)))
            if all(np.isfinite(tensor).all() for tensor in tensors)
            else NonFiniteError()
            for tensors in zip(*outputs, strict=True)
        ]

    @staticmethod
    def align_outputs(
        expected: Sequence[Float32Array], actual: Sequence[Float32Array], spec: ModelSpec
    ) -> list[Alignment]:
        """If a column is sorted, as after TopK, the rows of all outputs with that row count are also matched."""
        (pairs,) = alignments = TaskPostprocessor.align_outputs(expected, actual, spec)
        shapes = {
            index: shape
            for index, shape in enumerate(spec.outputs.values())
            if len(shape) in (1, 2) and math.prod(shape) == expected[index].size
        }
        for row_count in {length for shape in shapes.values() for length in shape}:
            if not _MIN_SORTED_ROWS <= row_count <= MAX_SORTED_ROWS:
                continue
            table_shapes = {index: shape for index, shape in shapes.items() if row_count in shape}
            parts = [
                [_reshape_to_rows(outputs[index], shape, row_count) for index, shape in table_shapes.items()]
                for outputs in (expected, actual)
            ]
            expected_columns, actual_columns = (np.hstack(table_parts).T for table_parts in parts)
            column = next(
                (index for index, values in enumerate(expected_columns) if is_sorted_descending(values)), None
            )
            if column is None:
                continue
            expected_table, actual_table = (
                RowTable(scores, [*table_parts, scores[:, None]])
                for scores, table_parts in zip((expected_columns[column], actual_columns[column]), parts, strict=True)
            )
            # The order is part of a raw result, so the sorted column is still compared by index.
            unmatched_pairs = [pair for index, pair in enumerate(pairs) if index not in table_shapes]
            unmatched_pairs.append((expected_table.scores, actual_table.scores))
            alignments.append(unmatched_pairs + align_rows(expected_table, actual_table, is_selected_by_score=True))
        return alignments


def _reshape_to_rows(values: Float32Array, shape: tuple[int, ...], row_count: int) -> Float32Array:
    return values.reshape(row_count, -1) if shape[0] == row_count else values.reshape(shape).T

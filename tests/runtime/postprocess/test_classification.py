import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from trtship.bundle import InputSpec, ModelSpec, MultiLabelHead
from trtship.errors import NonFiniteError
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.postprocess.scores import select_top_k
from trtship.runtime.results import ALL_CLASSES, PredictOptions

SCORE_VALUES = st.sampled_from([0.0, -0.0, 1.0, -1.0]) | st.floats(allow_nan=False, allow_infinity=False, width=32)


@given(arrays(np.float32, st.tuples(st.integers(1, 4), st.integers(0, 40)), elements=SCORE_VALUES), st.integers(1, 50))
def test_select_top_k_matches_stable_argsort(scores, count):
    np.testing.assert_array_equal(select_top_k(scores, count), np.argsort(-scores, kind="stable")[:, :count])


def test_multi_label_batch_has_per_image_class_counts_and_errors():
    postprocessor = Postprocessor(ModelSpec(("a", "b", "c"), InputSpec.for_yolo(8), MultiLabelHead()))
    logits = np.array([[1, 3, 2], [0, np.inf, 0], [-9, -8, 5]], np.float32)
    first, second, third = postprocessor.process_batch([logits], [None] * 3, PredictOptions(top_k=1))
    assert (first.labels, type(second), third.labels) == (["b", "c", "a"], NonFiniteError, ["c"])
    assert len(postprocessor.process_batch([logits], [None] * 3, PredictOptions(top_k=ALL_CLASSES))[2]) == 3


@given(
    arrays(np.float32, st.integers(1, 300), elements=st.sampled_from([0.0, 1.0]) | st.floats(-200, 200, width=32)),
    st.sampled_from([None, None, np.nan, np.inf, -np.inf]),
    st.integers(1, 20),
)
def test_single_image_fast_path_matches_batch_path(logits, invalid_value, top_k):
    logits[len(logits) // 2] = invalid_value or logits[0]
    postprocessor = Postprocessor(ModelSpec(("a",) * len(logits), InputSpec.for_yolo(8)))
    single, batched = (
        postprocessor.process_batch([np.tile(logits, (count, 1))], [None] * count, PredictOptions(top_k=top_k))[0]
        for count in (1, 2)
    )
    assert isinstance(single, NonFiniteError) == isinstance(batched, NonFiniteError) == (invalid_value is not None)
    for field in () if invalid_value else ("class_id", "confidence"):
        np.testing.assert_array_equal(getattr(single, field), getattr(batched, field), strict=True)

"""Open Inference Protocol inputs and assertions, shared by the tests of `trtship serve` and of Triton."""

import numpy as np
from tritonclient.http import InferInput


def create_image_input(encoded_images):
    return InferInput("image", [len(encoded_images)], "BYTES").set_data_from_numpy(np.array(encoded_images, object))


def assert_tensors_match(get_tensor, expected_results):
    """Compare the padded output tensors, which `get_tensor` returns by name, with the runtime's results."""
    counts = get_tensor("count")
    assert counts.tolist() == list(map(len, expected_results)) and counts.any()
    for index, (count, expected) in enumerate(zip(counts, expected_results, strict=True)):
        labels = [label.decode() if isinstance(label, bytes) else label for label in get_tensor("label")[index]]
        assert labels[:count] == expected.labels and (get_tensor("class_id")[index, count:] == -1).all()
        for name in ("confidence", "class_id", "xyxy"):
            if hasattr(expected, name):
                np.testing.assert_allclose(get_tensor(name)[index, :count], getattr(expected, name), atol=1e-3)

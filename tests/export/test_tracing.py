import numpy as np
import torch
from torch import nn

from trtship.export.tracing import export_to_onnx, run_eager
from trtship.graphs.editing import serialize_model
from trtship.graphs.runner import GraphRunner


class AdaptivePools(nn.Module):
    def forward(self, x):
        sizes = (1, 2, 4, 5, (3, 1), (None, 7), (25, 13))
        outputs = [nn.functional.adaptive_max_pool2d(x, size) for size in sizes]
        for size in (1, 5):
            outputs += nn.functional.adaptive_max_pool2d(x[:, 0], size, return_indices=True)
        return outputs


def test_adaptive_max_pool_is_exact_for_every_output_size():
    batch = np.random.default_rng(0).normal(-3, 1, (3, 2, 12, 15)).astype(np.float32)
    model = export_to_onnx(AdaptivePools().eval(), args=(torch.zeros(2, 2, 12, 15),), dynamic_shapes=({0: "batch"},))
    outputs = GraphRunner(serialize_model(model))(batch)
    for actual, expected in zip(outputs, run_eager(AdaptivePools(), batch), strict=True):
        np.testing.assert_array_equal(actual, expected)

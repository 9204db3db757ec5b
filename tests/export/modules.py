"""A minimal PyTorch module for the export tests."""

import torch
from torch import nn


class ConvThenFunction(nn.Module):
    """A seeded convolution with 4 output channels, followed by `function`."""

    def __init__(self, function, kernel_size=3, stride=1):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.function = nn.Conv2d(3, 4, kernel_size, stride), function

    def forward(self, x):
        return self.function(self.conv(x))

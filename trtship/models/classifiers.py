"""SE-ResNet50 and the baseline classifiers, from timm and torchvision."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
import torchvision
from timm.layers.squeeze_excite import SEModule
from torch import Tensor, nn

WeightMapping = Mapping[str, Tensor]  # a read-only state dict


def build_timm_model(name: str, class_count: int) -> nn.Module:
    module: nn.Module = timm.create_model(name, num_classes=class_count)
    return module


def download_timm_weights(name: str) -> WeightMapping:
    weights: WeightMapping = timm.create_model(name, pretrained=True).state_dict()
    return weights


def build_torchvision_model(name: str, class_count: int, **options: Any) -> nn.Module:
    module: nn.Module = torchvision.models.get_model(name, num_classes=class_count, **options)
    return module


def download_torchvision_weights(name: str) -> WeightMapping:
    weights: WeightMapping = torchvision.models.get_model_weights(name).DEFAULT.get_state_dict(progress=False)
    return weights


@torch.no_grad()
def initialize_se_as_identity(module: nn.Module) -> None:
    """Make an SE-ResNet that was loaded with a plain ResNet's weights compute the same function as that ResNet.

    Each squeeze-and-excitation gate starts at exactly 0.5, where the sigmoid's gradient is largest, and the affine
    parameters of the preceding batch norm are doubled to compensate.
    """
    for block in module.modules():
        if isinstance(se_module := getattr(block, "se", None), SEModule):
            for parameter in se_module.fc2.parameters():
                parameter.zero_()
            for parameter in block.get_submodule("bn3").parameters():
                parameter.mul_(2)

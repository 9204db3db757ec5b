"""Builds detectors with YOLOv5's neck and head, on a CSP backbone or a Swin Transformer."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from timm.models.swin_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from trtship.bundle import AnchorHead, AnchorLevel
from trtship.bundle.input_spec import ImageSize
from trtship.models.yolov5 import C3, SPPF, Concat, Conv, Detect, Yolov5, Yolov5Layer

SWIN_MODEL_NAME = "swin_tiny_patch4_window7_224.ms_in1k"
MAX_STRIDE = 32
# The nine k-means clusters of COCO's box sizes, from the YOLOv3 paper.
COCO_ANCHOR_HEAD = AnchorHead(
    (
        AnchorLevel(8, ((10, 13), (16, 30), (33, 23))),
        AnchorLevel(16, ((30, 61), (62, 45), (59, 119))),
        AnchorLevel(32, ((116, 90), (156, 198), (373, 326))),
    )
)
# 10 divides every stage's resolution at input sizes 320 and 640, so no window is padded. The default, 7, divides none.
_SWIN_WINDOW_SIZE = 10
_OBJECTNESS_PRIOR = 0.002


def build_csp_yolov5(labels: Sequence[str], stem_channels: int) -> Yolov5:
    """Build YOLOv5 v6. `stem_channels` is 16 for YOLOv5n and 32 for YOLOv5s."""
    layers: list[Yolov5Layer] = [(-1, Conv(3, stem_channels, 6, 2))]
    for stage_index, depth in enumerate((1, 2, 3, 1)):
        channels = 2 * stem_channels << stage_index
        layers += [(-1, Conv(channels // 2, channels, 3, 2)), (-1, C3(channels, channels, depth))]
    layers.append((-1, SPPF(16 * stem_channels, 16 * stem_channels)))
    return _attach_neck_and_head(layers, (4, 6), 4 * stem_channels, labels)


def build_swin_yolov5(labels: Sequence[str], size: ImageSize) -> Yolov5:
    """Build a Swin-T backbone for inputs of `size` pixels, with the neck and head of YOLOv5s."""
    backbone, base_channels = SwinBackbone(size), 128
    projections: list[Yolov5Layer] = [
        (0, SwinStageProjection(level_index, channels, base_channels << level_index))
        for level_index, channels in enumerate(backbone.channels)
    ]
    return _attach_neck_and_head([(-1, backbone), *projections], (1, 2), base_channels, labels)


class SwinBackbone(nn.Module):
    """Outputs Swin's features at strides 8, 16 and 32, in NHWC layout."""

    def __init__(self, size: ImageSize) -> None:
        super().__init__()
        swin: Any = timm.create_model(SWIN_MODEL_NAME, img_size=size, window_size=_SWIN_WINDOW_SIZE)
        self.patch_embed, self.layers = swin.patch_embed, swin.layers
        self.channels: list[int] = [stage["num_chs"] for stage in swin.feature_info[1:]]

    def forward(self, x: Tensor) -> list[Tensor]:
        features = [self.patch_embed(x)]
        for stage in self.layers:
            features.append(stage(features[-1]))
        return features[2:]


class SwinStageProjection(nn.Module):
    """Projects one Swin stage to an NCHW feature map. LayerNorm reduces outlier channels, which harm INT8 accuracy."""

    def __init__(self, level_index: int, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.level_index = level_index
        self.norm, self.project = nn.LayerNorm(in_channels), Conv(in_channels, out_channels)

    def forward(self, features: list[Tensor]) -> Any:
        return self.project(self.norm(features[self.level_index]).permute(0, 3, 1, 2))


def resample_position_biases(module: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return `weights` with any Swin relative position bias tables resampled to the window sizes of `module`.

    A window shrinks when a small input makes its stage's resolution lower than the window size.
    """
    module_state = module.state_dict()
    tables = {
        key: table for key, table in weights.items() if key.endswith("position_bias_table") and key in module_state
    }
    with warnings.catch_warnings(action="ignore"):  # timm's tensor indexing triggers a PyTorch warning
        return {**weights, **checkpoint_filter_fn(tables, module)}


def _attach_neck_and_head(
    layers: list[Yolov5Layer], lateral_indices: tuple[int, int], base_channels: int, labels: Sequence[str]
) -> Yolov5:
    """Append the FPN, PAN and anchor head to the backbone `layers`, whose last layer has stride 32.

    `lateral_indices` are the layers with strides 8 and 16, and `base_channels` is the channel count at stride 8.
    """
    reduction_indices, output_indices = {}, []
    for level_index in (1, 0):  # the top-down FPN path
        channels, reduction_indices[level_index] = base_channels << level_index, len(layers)
        layers += [(-1, Conv(2 * channels, channels)), (-1, nn.Upsample(scale_factor=2.0))]
        layers += [([-1, lateral_indices[level_index]], Concat()), (-1, C3(2 * channels, channels, residual=False))]
    for level_index in (0, 1):  # the bottom-up PAN path
        channels = base_channels << level_index
        output_indices.append(len(layers) - 1)
        layers += [(-1, Conv(channels, channels, 3, 2)), ([-1, reduction_indices[level_index]], Concat())]
        layers.append((-1, C3(2 * channels, 2 * channels, residual=False)))
    detect = Detect(len(labels), COCO_ANCHOR_HEAD, [base_channels << level_index for level_index in range(3)])
    # Almost every cell is background. Without these priors, the large initial gradients would degrade the backbone.
    with torch.no_grad():
        for bias in (parameter.view(-1, 5 + len(labels)) for parameter in detect.parameters() if parameter.ndim == 1):
            bias[:, 4], bias[:, 5:] = math.log(_OBJECTNESS_PRIOR), -math.log(max(len(labels) - 1, 0.01))
    return Yolov5([*layers, ([*output_indices, len(layers) - 1], detect)], labels)

"""The YOLOv5 architecture.

A YOLOv5 checkpoint pickles module objects, which are restored as these classes without calling `__init__`. The
attribute names (`cv1`, `m`, `f` and so on) are therefore fixed by that format, and `forward` may use no others.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from trtship.bundle import AnchorHead, AnchorLevel

# The index or indices of the layers that produce a module's inputs (-1 is the previous layer), and the module.
Yolov5Layer = tuple[int | list[int], nn.Module]


class Conv(nn.Module):
    """Convolution, batch norm and SiLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
        self.bn: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)
        self.act = nn.SiLU()

    def forward(self, x: Tensor) -> Any:
        return self.act(self.bn(self.conv(x)))

    def fold_batch_norm(self) -> None:
        batch_norm = getattr(self, "bn", None)  # a checkpoint that was saved after folding has no `bn` attribute
        if isinstance(batch_norm, nn.BatchNorm2d):
            self.conv = nn.utils.fuse_conv_bn_eval(self.conv, batch_norm)
        self.bn = nn.Identity()


class Bottleneck(nn.Module):
    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.cv1, self.cv2 = Conv(channels, channels), Conv(channels, channels, 3)
        self.add = residual

    def forward(self, x: Tensor) -> Any:
        branch = self.cv2(self.cv1(x))
        return x + branch if self.add else branch


class C3(nn.Module):
    """A cross-stage partial (CSP) block: half of the channels pass through `depth` bottlenecks, and half skip them."""

    def __init__(self, in_channels: int, out_channels: int, depth: int = 1, residual: bool = True) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.cv1, self.cv2 = Conv(in_channels, hidden_channels), Conv(in_channels, hidden_channels)
        self.cv3 = Conv(2 * hidden_channels, out_channels)
        self.m = nn.Sequential(*(Bottleneck(hidden_channels, residual) for _ in range(depth)))

    def forward(self, x: Tensor) -> Any:
        main_branch, skip_branch = self.m(self.cv1(x)), self.cv2(x)
        return self.cv3(torch.cat([main_branch, skip_branch], dim=1))


class SPPF(nn.Module):
    """Fast spatial pyramid pooling: one 5x5 max pool applied three times in sequence."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = Conv(in_channels, in_channels // 2), Conv(in_channels * 2, out_channels)
        self.m = nn.MaxPool2d(5, stride=1, padding=2)

    def forward(self, x: Tensor) -> Any:
        pyramid = [self.cv1(x)]
        for _ in range(3):
            pyramid.append(self.m(pyramid[-1]))
        return self.cv2(torch.cat(pyramid, dim=1))


class SPP(nn.Module):
    """The spatial pyramid pooling of older checkpoints: parallel max pools of sizes 5, 9 and 13."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = Conv(in_channels, in_channels // 2), Conv(in_channels * 2, out_channels)
        self.m = nn.ModuleList(nn.MaxPool2d(size, stride=1, padding=size // 2) for size in (5, 9, 13))

    def forward(self, x: Tensor) -> Any:
        reduced = self.cv1(x)
        return self.cv2(torch.cat([reduced, *(pool(reduced) for pool in self.m)], dim=1))


class Focus(nn.Module):
    """The stem of older checkpoints: a 2x2 space-to-depth in column-major order, followed by a convolution."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = Conv(4 * in_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Any:
        # The two steps equal one convolution with twice the kernel size and stride, which is faster, and which is
        # quantized like any other stem.
        conv = self.conv.conv
        out_channels, _, kernel_size, _ = conv.weight.shape
        weight = conv.weight.view(out_channels, 2, 2, -1, kernel_size, kernel_size).permute(0, 3, 4, 2, 5, 1)
        weight = weight.reshape(out_channels, -1, 2 * kernel_size, 2 * kernel_size)
        stride, padding = 2 * conv.stride[0], 2 * int(conv.padding[0])
        return self.conv.act(self.conv.bn(torch.conv2d(x, weight, conv.bias, stride, padding)))


class Concat(nn.Module):
    def forward(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors, dim=1)


class Detect(nn.Module):
    """The anchor head. It outputs logits, which the runtime decodes into boxes."""

    anchors: Tensor  # shape (levels, anchors, 2), in units of the level's stride

    def __init__(self, class_count: int, head: AnchorHead, in_channels: Sequence[int]) -> None:
        super().__init__()
        self.stride = torch.tensor([float(level.stride) for level in head.levels])
        anchor_sizes = torch.tensor([level.anchors for level in head.levels])
        self.register_buffer("anchors", anchor_sizes / self.stride[:, None, None])
        out_channels = anchor_sizes.shape[1] * (5 + class_count)
        self.m = nn.ModuleList(nn.Conv2d(channels, out_channels, 1) for channels in in_channels)

    def forward(self, features: list[Tensor]) -> tuple[Tensor, ...]:
        # NHWC is the output layout of the fastest convolution kernels, and makes each box's values contiguous.
        return tuple(conv(x).permute(0, 2, 3, 1) for conv, x in zip(self.m, features, strict=True))

    def to_anchor_head(self) -> AnchorHead:
        """Return the strides, and the anchor sizes in pixels."""
        return AnchorHead(
            tuple(
                AnchorLevel(round(stride), tuple(map(tuple, (anchors * stride).tolist())))
                for stride, anchors in zip(self.stride.tolist(), self.anchors, strict=True)
            )
        )


class Yolov5(nn.Module):
    """A sequence of layers. A layer's `f` attribute is the index or indices of its inputs; -1 is the previous layer."""

    def __init__(self, layers: Sequence[Yolov5Layer], names: Sequence[str]) -> None:
        super().__init__()
        self.model = nn.Sequential(*(layer for _, layer in layers))
        self.names: Sequence[str] | dict[int, str] = names
        for input_indices, layer in layers:
            cast(Any, layer).f = input_indices

    def forward(self, x: Tensor) -> Any:
        outputs: list[Any] = []
        for layer in self.model:
            input_indices = cast(int | list[int], layer.f)
            if isinstance(input_indices, int):
                outputs.append(layer(outputs[input_indices] if outputs else x))
            else:
                outputs.append(layer([outputs[index] for index in input_indices]))
        return outputs[-1]

    @property
    def head(self) -> AnchorHead:
        return cast(Detect, self.model[-1]).to_anchor_head()

    def prepare_for_inference(self) -> "Yolov5":
        """Convert to FP32, switch to evaluation mode and fold the batch norms, in place."""
        self.float().eval()
        for module in list(self.modules()):
            if isinstance(module, Conv):
                module.fold_batch_norm()
            elif isinstance(module, nn.Upsample):
                module.recompute_scale_factor = None  # unpickling sets it to True if the checkpoint predates it
        return self


# Each class, and its qualified name in a checkpoint's pickle.
PICKLE_NAMES: list[tuple[type[nn.Module], str]] = [
    *((block, f"models.common.{block.__name__}") for block in (Conv, Bottleneck, C3, SPP, SPPF, Focus, Concat)),
    (Detect, "models.yolo.Detect"),
    (Yolov5, "models.yolo.Model"),
    (Yolov5, "models.yolo.DetectionModel"),
]

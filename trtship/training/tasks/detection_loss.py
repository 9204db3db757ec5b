"""The loss of a YOLOv5 anchor head: GIoU for boxes, and binary cross-entropy for objectness and classes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import box_convert, generalized_box_iou_loss

from trtship.bundle import AnchorHead, InputSpec
from trtship.training.hyperparameters import Hyperparameters

# The objectness loss is a mean over each level's cells. A finer level has more cells per object, so it weighs more.
_OBJECTNESS_LEVEL_WEIGHTS = (4.0, 1.0, 0.4)
_REFERENCE_INPUT_SIZE = 640  # `objectness_gain` is scaled by the input's area relative to this size


def compute_detection_losses(
    outputs: Sequence[Tensor],
    targets: Tensor,
    head: AnchorHead,
    input_spec: InputSpec,
    hyperparameters: Hyperparameters,
) -> dict[str, Tensor]:
    """Return the weighted loss terms. Each row of `targets` is (batch index, class ID, x1, y1, x2, y2)."""
    cxcywh = box_convert(targets[:, 2:], "xyxy", "cxcywh")
    anchors = targets.new_tensor([level.anchors for level in head.levels])
    anchor_mask = _match_anchors(cxcywh[:, 2:], anchors, hyperparameters.anchor_ratio)
    smoothing = hyperparameters.label_smoothing
    box_loss, objectness_loss, class_loss = targets.new_zeros(3)
    levels = zip(outputs, head.levels, _OBJECTNESS_LEVEL_WEIGHTS, strict=True)
    for level_index, (output, level, level_weight) in enumerate(levels):
        grid = torch.unflatten(output, 3, (len(level.anchors), -1))  # (batch, height, width, anchors, 5 + classes)
        target_indices, anchor_indices, cells = _assign_cells(
            cxcywh[:, :2] / level.stride, anchor_mask[:, level_index], grid.shape[2], grid.shape[1]
        )
        grid_indices = (targets[target_indices, 0].long(), cells[:, 1], cells[:, 0], anchor_indices)
        logits, objectness_targets = grid[grid_indices], targets.new_zeros(grid.shape[:4])
        if len(logits):
            predicted_boxes = _decode_boxes(logits[:, :4], cells, anchors[level_index, anchor_indices], level.stride)
            giou_loss = generalized_box_iou_loss(predicted_boxes, targets[target_indices, 2:])
            box_loss = box_loss + giou_loss.mean()
            # The objectness target is the GIoU. If two objects share a cell and an anchor, the higher GIoU is used.
            flat_indices = torch.arange(objectness_targets.numel(), device=targets.device).view_as(objectness_targets)
            objectness_targets.view(-1).scatter_reduce_(0, flat_indices[grid_indices], 1 - giou_loss.detach(), "amax")
            class_count = logits.shape[1] - 5
            one_hot = functional.one_hot(targets[target_indices, 1].long(), class_count)
            class_targets = one_hot * (1 - smoothing) + smoothing / 2
            mean_class_loss = _compute_bce_loss(logits[:, 5:], class_targets, hyperparameters.class_positives)
            class_loss = class_loss + mean_class_loss * class_count
        level_loss = _compute_bce_loss(grid[..., 4], objectness_targets, hyperparameters.objectness_positives)
        objectness_loss = objectness_loss + level_weight * level_loss
    area_ratio = (input_spec.height / _REFERENCE_INPUT_SIZE) * (input_spec.width / _REFERENCE_INPUT_SIZE)
    return {
        "box": hyperparameters.box_gain * box_loss,
        "objectness": hyperparameters.objectness_gain * area_ratio * objectness_loss,
        "class": hyperparameters.class_gain * class_loss,
    }


def _decode_boxes(logits: Tensor, cells: Tensor, anchors: Tensor, stride: int) -> Tensor:
    """Decode box logits to xyxy. This is a differentiable equivalent of the runtime's decoding."""
    offsets, scales = (2 * logits.sigmoid()).chunk(2, dim=1)
    xyxy: Tensor = box_convert(torch.cat([(cells + offsets - 0.5) * stride, anchors * scales**2], 1), "cxcywh", "xyxy")
    return xyxy


def _match_anchors(box_sizes: Tensor, anchors: Tensor, max_ratio: float) -> Tensor:
    """Return an (objects, levels, anchors) mask of the anchors within `max_ratio` of a box in both width and height.

    The closest anchor always matches, so every object is assigned.
    """
    ratios = (box_sizes[:, None, None] / anchors).log().abs().amax(dim=3).exp()
    return (ratios < max_ratio) | (ratios == ratios.flatten(1).amin(dim=1)[:, None, None])


def _assign_cells(
    centres: Tensor, anchor_mask: Tensor, grid_width: int, grid_height: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the target index, anchor index and (x, y) cell of each positive sample. `centres` is in grid units.

    An object is assigned to the cell that contains its centre, and to the nearer adjacent cell along each axis.
    """
    centre_cells = centres.floor().long()
    directions = torch.where(centres - centre_cells < 0.5, -1, 1)
    cells = centre_cells[:, None] + directions[:, None] * centre_cells.new_tensor([[0, 0], [1, 0], [0, 1]])
    is_in_bounds = ((cells >= 0) & (cells < cells.new_tensor([grid_width, grid_height]))).all(dim=2)
    is_positive = anchor_mask[:, :, None] & is_in_bounds[:, None]
    target_indices, anchor_indices, cell_indices = is_positive.nonzero(as_tuple=True)
    return target_indices, anchor_indices, cells[target_indices, cell_indices]


def _compute_bce_loss(logits: Tensor, targets: Tensor, positive_weight: float) -> Tensor:
    return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=logits.new_tensor(positive_weight))

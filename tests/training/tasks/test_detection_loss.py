import numpy as np
import torch

from trtship.bundle import InputSpec, ModelSpec, Task
from trtship.models.detectors import COCO_ANCHOR_HEAD
from trtship.runtime.imaging.preprocessing import create_identity_transform
from trtship.runtime.postprocess import Postprocessor
from trtship.runtime.results import PredictOptions
from trtship.training.hyperparameters import Hyperparameters
from trtship.training.tasks import get_training_task

SPEC = ModelSpec(("a", "b", "c"), InputSpec.for_yolo(64), COCO_ANCHOR_HEAD)


def create_outputs(batch_size):
    return [torch.zeros(batch_size, *shape, requires_grad=True) for shape in SPEC.outputs.values()]


def compute_losses(outputs, targets):
    return get_training_task(Task.DETECT).compute_losses(outputs, targets, SPEC, Hyperparameters())


def test_outputs_that_minimize_loss_decode_to_ground_truth():
    # The last box is too narrow for any anchor to be within `anchor_ratio`.
    targets = torch.tensor([[0, 2, 3, 5, 40, 30], [0, 0, 44, 40, 64, 64], [1, 1, 30, 11, 32, 53.0]])
    outputs = create_outputs(3)
    optimizer = torch.optim.Adam(outputs, 0.2)
    for step in range(120):
        optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 120)
        optimizer.zero_grad()
        sum(compute_losses(outputs, targets).values()).backward()
        optimizer.step()
    transform = create_identity_transform(SPEC.preprocessing)
    for image_index in range(3):
        image_outputs = [output[image_index].detach().numpy() for output in outputs]
        actual = Postprocessor(SPEC)(image_outputs, transform, PredictOptions(confidence=0.5))
        expected, order = targets[targets[:, 0] == image_index], np.argsort(-actual.class_id)
        assert actual.class_id[order].tolist() == expected[:, 1].tolist()
        np.testing.assert_allclose(actual.xyxy[order], expected[:, 2:], atol=0.5)


def test_box_loss_is_zero_without_targets():
    assert compute_losses(create_outputs(3), torch.zeros(0, 6))["box"] == 0

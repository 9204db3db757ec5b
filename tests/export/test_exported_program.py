import numpy as np
import pytest
import torch
from torch import nn

import trtship
from tests import networks
from tests.synthetic_images import create_scene
from trtship.errors import ExportError
from trtship.runtime.imaging.preprocessing import create_input_tensor

IMAGE = create_scene(5)


def test_static_batch_program_converts_unless_in_training_mode_or_corrupt(tmp_path):
    module = nn.Sequential(nn.BatchNorm2d(3), networks.create_classifier())

    def save_program():
        torch.export.save(torch.export.export(module, (torch.zeros(1, 3, 32, 32),)), tmp_path / "m.pt2")
        return tmp_path / "m.pt2"

    with pytest.raises(ExportError, match="training mode"):
        trtship.convert(save_program(), tmp_path / "b", normalization="imagenet")
    module.eval()
    bundle = trtship.convert(save_program(), tmp_path / "b", normalization="imagenet")
    actual = trtship.load(bundle.path, device="cpu").predict_batch([create_scene(0), IMAGE])[1]
    batch = torch.from_numpy(create_input_tensor(IMAGE, bundle.manifest.description.preprocessing))
    expected = module(batch).softmax(1)[0].detach()
    np.testing.assert_allclose(actual.confidence, expected[actual.class_id], atol=1e-4)
    (tmp_path / "m.pt2").write_text("not a program")
    with pytest.raises(ExportError, match="cannot be read as an ExportedProgram"):
        trtship.convert(tmp_path / "m.pt2", tmp_path / "b")

import pytest
import timm
import torch
from torch import nn

from trtship.export.sources.registry import load_model
from trtship.export.sources.timm_hub import prepare_timm_module


@pytest.mark.parametrize("options", [{"num_classes": 0}, {"features_only": True}])
def test_feature_extractor_has_the_raw_task(options):
    model = prepare_timm_module(timm.create_model("test_resnet", **options))
    assert (model.task, model.labels) == ("raw", None)


@pytest.mark.parametrize(("class_count", "task"), [(0, None), (1000, None), (1000, "raw")])
def test_assigned_classifier_takes_precedence_over_num_classes(class_count, task):
    module = timm.create_model("test_resnet", num_classes=class_count)
    module.fc = nn.Identity() if task else nn.Linear(module.num_features, 3)
    model = prepare_timm_module(module)
    assert (model.task, model.labels) == (task, None)


def test_config_may_be_oblong_and_have_one_channel():
    overlay = {"input_size": (1, 32, 64), "crop_pct": 0.8, "mean": (0.4,), "std": (0.2,)}
    spec = prepare_timm_module(
        timm.create_model("test_resnet", in_chans=1, pretrained_cfg_overlay=overlay)
    ).preprocessing
    assert (spec.shape, spec.resize_to, spec.mean, spec.std) == ((1, 32, 64), (40, 80), (0.4,), (0.2,))


def test_weights_without_a_classifier_give_a_feature_extractor(tmp_path):
    module = timm.create_model("test_resnet", num_classes=0).eval()
    torch.save(module.state_dict(prefix="backbone."), tmp_path / "weights.pt")
    model, batch = load_model("timm/test_resnet", tmp_path / "weights.pt"), torch.ones(1, 3, 32, 32)
    assert model.task == "raw"
    torch.testing.assert_close(model.module(batch), module(batch))

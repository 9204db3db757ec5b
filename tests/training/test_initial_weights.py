import pytest
import timm
import torch
from torchvision.models import googlenet

from tests.networks import fit_batch_norms
from trtship.errors import ExportError, TrainingError
from trtship.export.sources.trained_checkpoint import CheckpointMetadata
from trtship.models.architectures import ARCHITECTURES
from trtship.models.detectors import SWIN_MODEL_NAME, build_csp_yolov5
from trtship.training.initial_weights import InitialWeights, resolve_initial_weights
from trtship.training.trainer import build_model


def create_metadata(architecture_name, size=None):
    return CheckpointMetadata(architecture_name, ("a", "b"), ARCHITECTURES[architecture_name].create_input_spec(size))


def build_pretrained_model(architecture_name, state_dict, size=64, source_metadata=None):
    initial_weights = InitialWeights(state_dict, "source.pt", source_metadata)
    module, new_keys = build_model(create_metadata(architecture_name, size), initial_weights, seed=1)
    return module.eval(), new_keys


def test_new_se_blocks_preserve_features_and_receive_gradients():
    resnet, batch = fit_batch_norms(timm.create_model("resnet50"), 32), torch.rand(2, 3, 32, 32)
    se_resnet, new_keys = build_pretrained_model("se-resnet50", resnet.state_dict())
    for module in resnet.modules():
        module.eps = 1e-5  # `fit_batch_norms` changed it, and it is not in the state dict
    features = se_resnet.forward_features(batch)
    torch.testing.assert_close(features, resnet.forward_features(batch), rtol=1e-3, atol=1e-3)
    assert len({key.partition(".se.")[0] for key in new_keys if ".se." in key}) == 16
    features.sum().backward()
    assert se_resnet.layer4[-1].se.fc2.weight.grad.any()


@pytest.mark.parametrize("name", ["resnet18", "mobilenet", "googlenet"])
def test_classifier_loads_all_weights_except_head(name):
    source = googlenet(init_weights=False) if name == "googlenet" else ARCHITECTURES[name].build(range(1000), 224)
    weights = source.state_dict()
    module, new_keys = build_pretrained_model(name, weights)
    assert len(new_keys) == 2 and module(torch.rand(1, 3, 64, 64)).shape == (1, 2)
    assert all(torch.equal(value, weights[key]) for key, value in module.state_dict().items() if key not in new_keys)


def test_swin_classifier_weights_initialize_backbone():
    weights = timm.create_model(SWIN_MODEL_NAME).state_dict()
    module, new_keys = build_pretrained_model("swin-yolov5", weights, 320)
    assert not any(key.startswith("model.0.") for key in new_keys)
    assert torch.equal(module.model[0].layers[3].blocks[1].mlp.fc2.weight, weights["layers.3.blocks.1.mlp.fc2.weight"])
    blocks = [block for stage in module.model[0].layers for block in stage.blocks]
    assert all(block.input_resolution[0] % block.window_size[0] == 0 for block in blocks)


@pytest.mark.parametrize("labels_match", [False, True])
def test_detector_loads_class_weights_only_if_labels_match(labels_match):
    torch.manual_seed(0)
    source, batch = build_csp_yolov5(["x", "y"], 16).eval(), torch.rand(1, 3, 64, 64)
    source.model[-1].anchors *= 2
    source_metadata = create_metadata("yolov5n") if labels_match else None
    module, _ = build_pretrained_model("yolov5n", source.state_dict(), source_metadata=source_metadata)
    expected, actual = (model(batch)[0].unflatten(3, (3, 7)) for model in (source, module))
    torch.testing.assert_close(actual[..., :5], expected[..., :5])
    assert torch.equal(actual[..., 5:], expected[..., 5:]) == labels_match
    assert module.head == source.head


def test_detector_rejects_weights_of_other_architecture():
    with pytest.raises(ExportError, match=r"source.pt does not match the model: shape mismatch"):
        build_pretrained_model("yolov5s", build_csp_yolov5(["x", "y"], 16).state_dict())


def test_failed_download_raises_training_error(monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(timm, "create_model", raise_network_error)
    with pytest.raises(TrainingError, match=r"no route.*--weights.*--no-pretrained"):
        resolve_initial_weights("resnet18", None)

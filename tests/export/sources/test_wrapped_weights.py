"""`--weights` from a module that wraps the model, or that has a replaced classifier."""

from collections import OrderedDict, defaultdict

import pytest
import torch
from torch import nn

from trtship.errors import ExportError
from trtship.export.sources.hubs import create_with_weights
from trtship.export.sources.registry import load_model

BATCH = torch.linspace(-1, 1, 2 * 3 * 8 * 8).reshape(2, 3, 8, 8)


class AttributeDict(dict):
    """The class in which Lightning saves hyperparameters."""


def create_network(num_classes=10):
    """A miniature of torchvision's MobileNetV3, whose classifier has a hidden layer."""
    features = nn.Sequential(nn.Conv2d(3, 4, 8), nn.BatchNorm2d(4), nn.Flatten())
    classifier = nn.Sequential(nn.Linear(4, 6), nn.Hardswish(), nn.Dropout(), nn.Linear(6, num_classes))
    return nn.Sequential(OrderedDict(features=features, classifier=classifier)).eval()


@pytest.fixture
def network():
    torch.manual_seed(0)
    return create_network(3)


@pytest.fixture
def save_weights(tmp_path):
    def save_checkpoint(state):
        torch.save(
            {"hyper_parameters": AttributeDict(rates=defaultdict(list, a=[1])), "state_dict": state},
            tmp_path / "weights.ckpt",
        )
        return tmp_path / "weights.ckpt"

    return save_checkpoint


@pytest.mark.parametrize("prefix", ["", "model.", "net.", "backbone.", "model.module.net.", "model._orig_mod."])
def test_prefix_is_removed_and_training_state_is_ignored(network, save_weights, prefix):
    training_state = {"criterion.weight": torch.ones(3), "val_acc.total": torch.ones(()), "confmat.m": torch.eye(3)}
    path = save_weights(network.state_dict(prefix=prefix) | training_state)
    for module in (create_with_weights(create_network, path), load_model(create_network(3), path).module):
        torch.testing.assert_close(module.eval()(BATCH), network(BATCH))


@pytest.mark.parametrize("prefixes", [("model.", "teacher."), ("", "module.")])
def test_two_models_are_rejected_with_a_working_remedy(network, save_weights, prefixes):
    path = save_weights(
        state := create_network(3).state_dict(prefix=prefixes[0]) | network.state_dict(prefix=prefixes[1])
    )
    with pytest.raises(ExportError, match=f"2 key prefixes, {prefixes[0]!r}, {prefixes[1]!r}") as error_info:
        create_with_weights(create_network, path)
    exec(error_info.value.remedy.partition(": ")[2], {"torch": torch, "state_dict": state, "path": path})
    torch.testing.assert_close(create_with_weights(create_network, path).eval()(BATCH), network(BATCH))


@pytest.mark.parametrize("key", ["head.weight", "mean", "temperature", "metric_fc.weight", "classifier.weight"])
def test_layer_outside_the_prefix_is_rejected(network, save_weights, key):
    path = save_weights(network.state_dict(prefix="backbone.") | {key: torch.eye(3)})
    with pytest.raises(ExportError, match=rf"prefix 'backbone.', and also {key}.*file.py:factory"):
        create_with_weights(create_network, path)


@pytest.mark.parametrize(("name", "feature_count"), [("classifier", 4), ("classifier.3", 6)])
@pytest.mark.parametrize("layer_count", [1, 2])
def test_head_of_dropout_and_linear_is_loaded(network, save_weights, name, feature_count, layer_count):
    layers = [nn.Dropout(), nn.Linear(feature_count, 5, bias=layer_count == 2)]
    network.set_submodule(name, nn.Sequential(*layers[-layer_count:]).eval())
    module = create_with_weights(create_network, save_weights(network.state_dict(prefix="model.")))
    torch.testing.assert_close(module.eval()(BATCH), network(BATCH))


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 3)],
        lambda: [nn.Linear(6, 3), nn.Sigmoid()],
        lambda: [nn.Dropout(), nn.Linear(6, 3), nn.Sigmoid()],
        lambda: [nn.Tanh(), nn.Dropout(), nn.Linear(6, 3)],
    ],
)
def test_head_with_an_activation_is_rejected(network, save_weights, create_layers):
    network.classifier[3] = nn.Sequential(*create_layers())
    path = save_weights(network.state_dict(prefix="model."))
    with pytest.raises(ExportError, match=r"does not record its activation functions.*file.py:factory"):
        create_with_weights(create_network, path)
    torch.testing.assert_close(load_model(network, path).module(BATCH), network.eval()(BATCH))


def test_activation_appended_to_the_original_head_is_rejected(network, save_weights):
    network.classifier.append(nn.Sigmoid())
    with pytest.raises(ExportError, match=r"a layer after classifier.3.*file.py:factory"):
        create_with_weights(create_network, save_weights(network.state_dict()))

"""Loading the PyTorch model that a benchmark compares with."""

import pytest
import torch

import trtship
from tests import networks
from trtship.bundle import Bundle
from trtship.errors import ParityError, UnavailableError
from trtship.export.source_model import load_source_model


def test_load_source_model_rejects_different_weights(classifier_bundle):
    with pytest.raises(ParityError, match="outputs of the module do not match"):
        load_source_model(Bundle.open(classifier_bundle), networks.create_classifier(seed=1), None)


def test_load_source_model_runs_recorded_factory_only_if_passed_explicitly(tmp_path):
    (script_path := tmp_path / "net.py").write_text("from tests.networks import create_classifier")
    factory = f"{script_path}:create_classifier"
    torch.save(networks.create_classifier(seed=1).state_dict(), tmp_path / "net.pt")
    bundle = trtship.convert(
        factory, tmp_path / "net.bundle", weights=tmp_path / "net.pt", size=32, normalization="imagenet"
    )
    with pytest.raises(UnavailableError, match=r"--model .*net\.py:create_classifier"):
        load_source_model(bundle, None, None)
    assert load_source_model(bundle, factory, None).weights.endswith("net.pt")

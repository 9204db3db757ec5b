"""A factory function for a custom architecture. Only the weights come from the checkpoint.

trtship convert examples/own_model.py:screener --weights best.pt --labels labels.txt --size 160 \
    --normalization imagenet -o own.bundle
"""

from torch import nn
from torchvision.models import resnet18


def screener() -> nn.Module:
    model = resnet18()
    model.fc = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 2))
    return model

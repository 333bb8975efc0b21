"""Well-known networks, under the `state_dict` keys of their published weights."""

from bibun.models.gpt2 import GPT2, Cache, GPT2Config
from bibun.models.pretrained import from_pretrained
from bibun.models.resnet import ResNet, resnet18, resnet50
from bibun.models.small import MLP, LeNet
from bibun.models.vgg import VGG16, vgg16

__all__ = [
    "GPT2",
    "MLP",
    "VGG16",
    "Cache",
    "GPT2Config",
    "LeNet",
    "ResNet",
    "from_pretrained",
    "resnet18",
    "resnet50",
    "vgg16",
]

"""VGG-16 (Simonyan and Zisserman), laid out as torchvision lays it out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bibun import nn
from bibun.models.weights import Source, with_weights
from bibun.nn.checks import expect_shape

_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))
_TIMM_NAMES = {"pre_logits.fc1": "classifier.0", "pre_logits.fc2": "classifier.3", "head.fc": "classifier.6"}


class VGG16(nn.Module):
    """Thirteen convolutions and three linear layers, under torchvision's keys."""

    def __init__(self, num_classes: int = 1000, dropout: float = 0.5) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        inputs = 3
        with nn.init.skipped():
            for outputs, count in _STAGES:
                for _ in range(count):
                    layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
                    inputs = outputs
                layers.append(nn.MaxPool2d(2))
            self.features = nn.Sequential(*layers)
            self.avgpool = nn.AdaptiveAvgPool2d(7)
            self.classifier = nn.Sequential(
                *(nn.Linear(512 * 7 * 7, 4096), nn.ReLU(), nn.Dropout(dropout)),
                *(nn.Linear(4096, 4096), nn.ReLU(), nn.Dropout(dropout)),
                nn.Linear(4096, num_classes),
            )
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, 0, 0.01)

    def forward(self, images: Any) -> Any:
        x = expect_shape("VGG16", "images", images, ("batch", "channels", "height", "width"))
        return self.classifier(self.avgpool(self.features(x)).reshape(len(x), 512 * 7 * 7))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """This takes timm's keys too, where the first two linear layers are convolutions."""
        if isinstance(state_dict, Mapping):
            state_dict = dict(_own_entry(key, value) for key, value in state_dict.items())
        return super().load_state_dict(state_dict, strict)


def _own_entry(key: str, value: Any) -> tuple[str, Any]:
    layer, _, name = key.rpartition(".")
    if layer not in _TIMM_NAMES:
        return key, value
    return f"{_TIMM_NAMES[layer]}.{name}", np.reshape(value, (len(value), -1)) if np.ndim(value) == 4 else value


def vgg16(*, weights: Source | None = None, num_classes: int = 1000, dropout: float = 0.5) -> VGG16:
    """A VGG-16, with random weights or those of a file, a folder or a hub name."""
    return with_weights(lambda: VGG16(num_classes, dropout), weights)

"""Residual networks (He, Zhang, Ren and Sun), laid out as torchvision and timm lay them out."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bibun import nn
from bibun.models.weights import Source, with_weights
from bibun.nn.checks import expect_shape
from bibun.nn.functional import max_pool2d, relu

DEPTHS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
"""The number of blocks in each stage, and whether they are bottlenecks."""


def _convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    with nn.init.skipped():
        layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Module:
    if stride == 1 and inputs == outputs:
        return nn.Identity()
    return nn.Sequential(_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Any) -> Any:
        y = relu(self.bn1(self.conv1(x)))
        return relu(self.bn2(self.conv2(y)) + self.downsample(x))


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = _convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _convolution(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)

    def forward(self, x: Any) -> Any:
        y = relu(self.bn1(self.conv1(x)))
        y = relu(self.bn2(self.conv2(y)))
        return relu(self.bn3(self.conv3(y)) + self.downsample(x))


class ResNet(nn.Module):
    """Four stages of `depths` blocks. With no classes, it returns the pooled features."""

    def __init__(self, depths: Sequence[int], bottleneck: bool = False, num_classes: int = 1000) -> None:
        super().__init__()
        if len(depths) != 4 or min(depths) < 1:
            raise ValueError(f"ResNet needs four stages of at least one block, such as [2, 2, 2, 2], not {depths}.")
        block, first = (Bottleneck, 256) if bottleneck else (BasicBlock, 64)
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2), nn.BatchNorm2d(64)
        stages, inputs = [], 64
        for stage, depth in enumerate(depths):
            outputs = first << stage
            opening = block(inputs, outputs, 2 if stage else 1)
            stages.append(nn.Sequential(opening, *(block(outputs, outputs, 1) for _ in range(depth - 1))))
            inputs = outputs
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(inputs, num_classes) if num_classes else nn.Identity()

    def forward(self, images: Any) -> Any:
        x = expect_shape("ResNet", "images", images, ("batch", "channels", "height", "width"))
        x = max_pool2d(relu(self.bn1(self.conv1(x))), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean(axis=(2, 3)))

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """This takes the keys of transformers too, and those of old files, which do not count batches."""
        if isinstance(state_dict, Mapping):
            state_dict = {_own_key(key): value for key, value in state_dict.items()}
            if not any(key.endswith("num_batches_tracked") for key in state_dict):
                counts = {key: count for key, count in self.named_buffers() if key.endswith("num_batches_tracked")}
                state_dict |= counts
        return super().load_state_dict(state_dict, strict)


def _own_key(key: str) -> str:
    pattern = r"resnet\.(?:embedder\.embedder|encoder\.stages\.(\d+)\.layers\.(\d+)\.(?:layer\.(\d+)|shortcut))"
    found = re.fullmatch(pattern + r"\.(convolution|normalization)\.(\w+)", key)
    if found is None:
        return re.sub(r"^classifier\.1\.", "fc.", key)
    stage, block, position, kind, name = found.groups()
    short = "conv" if kind == "convolution" else "bn"
    if stage is None:
        return f"{short}1.{name}"
    layer = f"downsample.{int(short == 'bn')}" if position is None else f"{short}{int(position) + 1}"
    return f"layer{int(stage) + 1}.{block}.{layer}.{name}"


def resnet18(*, weights: Source | None = None, num_classes: int = 1000) -> ResNet:
    """A ResNet-18, with random weights or those of a file, a folder or a hub name."""
    return with_weights(lambda: ResNet(*DEPTHS["resnet18"], num_classes), weights)


def resnet50(*, weights: Source | None = None, num_classes: int = 1000) -> ResNet:
    """A ResNet-50, with random weights or those of a file, a folder or a hub name."""
    return with_weights(lambda: ResNet(*DEPTHS["resnet50"], num_classes), weights)

"""A multilayer perceptron and LeNet."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from bibun import nn
from bibun.nn.checks import expect_shape
from bibun.nn.functional import max_pool2d, relu


class MLP(nn.Sequential):
    """Linear layers through `sizes`, such as [784, 128, 10], with an activation and any dropout between them."""

    def __init__(
        self, sizes: Sequence[int], activation: Callable[[], nn.Module] = nn.ReLU, dropout: float = 0.0
    ) -> None:
        if not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ValueError(f"MLP needs the sizes from input to output, such as [784, 128, 10], but got {sizes!r}.")
        if isinstance(activation, nn.Module):
            raise TypeError(f"MLP makes an activation for each layer, so pass nn.{type(activation).__name__} itself.")
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(sizes):
            if layers:
                layers += [activation(), nn.Dropout(dropout)] if dropout else [activation()]
            layers.append(nn.Linear(inputs, outputs))
        super().__init__(*layers)


class LeNet(nn.Module):
    """Two convolutions and three linear layers, with ReLU and max pooling, for square images."""

    def __init__(self, num_classes: int = 10, in_channels: int = 1, image_size: int = 28) -> None:
        super().__init__()
        side = ((image_size - 4) // 2 - 4) // 2
        if side < 1:
            raise ValueError(f"LeNet needs an image_size of at least 16, but got {image_size}.")
        self.in_channels, self.image_size = in_channels, image_size
        self.conv1 = nn.Conv2d(in_channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * side * side, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, num_classes)

    def forward(self, images: Any) -> Any:
        x = expect_shape("LeNet", "images", images, ("batch", self.in_channels, self.image_size, self.image_size))
        x = max_pool2d(relu(self.conv1(x)), 2)
        x = max_pool2d(relu(self.conv2(x)), 2)
        x = relu(self.fc1(x.reshape(len(x), self.fc1.in_features)))
        return self.fc3(relu(self.fc2(x)))

"""Whole networks."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bibun.dezero import functions as F
from bibun.dezero import utils
from bibun.dezero.layers import Conv2d, Layer, Linear


class Model(Layer):
    """A layer that can draw itself."""

    def plot(self, *inputs: Any, to_file: str | os.PathLike[str] = "model.png") -> Any:
        return utils.plot_dot_graph(self(*inputs), verbose=True, to_file=to_file)


class Sequential(Model):
    """Calls layers or plain functions in turn. They are also its attributes `l0`, `l1` and so on."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        self.layers = list(layers)
        for index, layer in enumerate(layers):
            setattr(self, f"l{index}", layer)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x


class MLP(Sequential):
    """Linear layers with an activation after each but the last."""

    def __init__(self, fc_output_sizes: Iterable[int], activation: Callable[..., Any] = F.sigmoid) -> None:
        super().__init__(*map(Linear, fc_output_sizes))
        self.activation = activation

    def forward(self, x: Any) -> Any:
        for layer in self.layers[:-1]:
            x = self.activation(layer(x))
        return self.layers[-1](x)


class VGG16(Model):
    """Simonyan and Zisserman's classifier of 224 × 224 pictures into ImageNet's 1,000 classes."""

    WEIGHTS_PATH = "https://github.com/koki0702/dezero-models/releases/download/v0.1/vgg16.npz"
    _BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))

    def __init__(self, pretrained: bool = False) -> None:
        for block, (channels, depth) in enumerate(self._BLOCKS, 1):
            for number in range(1, depth + 1):
                setattr(self, f"conv{block}_{number}", Conv2d(channels, kernel_size=3, pad=1))
        self.fc6, self.fc7, self.fc8 = Linear(4096), Linear(4096), Linear(1000)
        if pretrained:
            self.load_weights(utils.get_file(self.WEIGHTS_PATH))

    def forward(self, x: Any) -> Any:
        for block, (_, depth) in enumerate(self._BLOCKS, 1):
            for number in range(1, depth + 1):
                x = F.relu(getattr(self, f"conv{block}_{number}")(x))
            x = F.pooling(x, 2, 2)
        x = F.dropout(F.relu(self.fc6(F.flatten(x))))
        return self.fc8(F.dropout(F.relu(self.fc7(x))))

    @staticmethod
    def preprocess(image: Any, size: tuple[int, int] | None = (224, 224), dtype: Any = np.float32) -> np.ndarray:
        """A PIL image as the network expects it: channels first, in BGR order, less ImageNet's mean."""
        image = image.convert("RGB")
        pixels = np.asarray(image.resize(size) if size else image, dtype)
        return (pixels[..., ::-1] - np.array([103.939, 116.779, 123.68], dtype)).transpose(2, 0, 1)

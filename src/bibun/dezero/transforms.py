"""Steps that prepare one sample, as a PIL image or an array."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bibun.dezero.utils import pair

_BILINEAR = 2  # Pillow's number for it, which saves importing Pillow.


class Compose:
    """Applies transforms in turn."""

    def __init__(self, transforms: Iterable[Callable[[Any], Any]] = ()) -> None:
        self.transforms = list(transforms)

    def __call__(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


class Convert:
    """Changes an image's mode, to one of Pillow's or to "BGR"."""

    def __init__(self, mode: str = "RGB") -> None:
        self.mode = mode

    def __call__(self, img: Any) -> Any:
        from PIL import Image

        return Image.merge("RGB", img.convert("RGB").split()[::-1]) if self.mode == "BGR" else img.convert(self.mode)


class Resize:
    """Scales an image to (width, height)."""

    def __init__(self, size: Any, mode: int = _BILINEAR) -> None:
        self.size, self.mode = pair(size), mode

    def __call__(self, img: Any) -> Any:
        return img.resize(self.size, self.mode)


class CenterCrop:
    """Keeps the middle (width, height) of an image."""

    def __init__(self, size: Any) -> None:
        self.size = pair(size)

    def __call__(self, img: Any) -> Any:
        width, height = self.size
        left, top = (img.width - width) // 2, (img.height - height) // 2
        return img.crop((left, top, left + width, top + height))


class ToArray:
    """An image as an array with its channels first. An array passes through."""

    def __init__(self, dtype: Any = np.float32) -> None:
        self.dtype = dtype

    def __call__(self, img: Any) -> np.ndarray:
        return img if isinstance(img, np.ndarray) else np.atleast_3d(np.array(img, self.dtype)).transpose(2, 0, 1)


class ToPIL:
    """An array of bytes with its channels first as an image."""

    def __call__(self, array: np.ndarray) -> Any:
        from PIL import Image

        return Image.fromarray(array[0] if len(array) == 1 else array.transpose(1, 2, 0))


class Normalize:
    """`(array - mean) / std`. Each is a number, or has an entry for each channel."""

    def __init__(self, mean: Any = 0, std: Any = 1) -> None:
        self.mean, self.std = mean, std

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return (array - _per_channel(self.mean, array)) / _per_channel(self.std, array)


class Flatten:
    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.flatten()


class AsType:
    def __init__(self, dtype: Any = np.float32) -> None:
        self.dtype = dtype

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.astype(self.dtype)


class ToInt(AsType):
    def __init__(self, dtype: Any = int) -> None:
        super().__init__(dtype)


ToFloat = AsType


def _per_channel(values: Any, array: np.ndarray) -> np.ndarray:
    # In a float dtype, since bytes would wrap round below zero.
    values = np.asarray(values, array.dtype if array.dtype.kind == "f" else np.float64)
    return values.reshape(-1, *[1] * (array.ndim - 1)) if values.ndim else values

"""The book's data sets."""

import ast
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bibun.data import images
from bibun.dezero import utils
from bibun.dezero.transforms import Compose, Flatten, Normalize, ToFloat

Transform = Callable[[Any], Any] | None
_UNCHANGED = Compose()
_FLAT_FRACTIONS = Compose([Flatten(), ToFloat(), Normalize(0.0, 255.0)])
_CIFAR_SCALING = Compose([ToFloat(), Normalize(0.5, 0.5)])


class Dataset:
    """A subclass sets `data` and `label` in `prepare`. An index gives `(x, t)`; `t` is None if there are no labels."""

    def __init__(self, train: bool = True, transform: Transform = None, target_transform: Transform = None) -> None:
        self.train = train
        self.transform = _UNCHANGED if transform is None else transform
        self.target_transform = _UNCHANGED if target_transform is None else target_transform
        self.data: Any = None
        self.label: Any = None
        self.prepare()

    def prepare(self) -> None:
        """Set `data` and `label`."""

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        if not np.isscalar(index):
            raise TypeError(f"a Dataset takes one index at a time, but got {index!r}; use a DataLoader for batches.")
        x = self.transform(self.data[index])
        return x, None if self.label is None else self.target_transform(self.label[index])

    def __len__(self) -> int:
        return len(self.data)


def get_spiral(train: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """300 points on three spiral arms. This seeds NumPy's global generator, and the book's programs rely on that."""
    np.random.seed(1984 if train else 2020)
    arm, along = np.divmod(np.arange(300), 100)
    radius = along / 100
    angle = 4.0 * arm + 4.0 * radius + 0.2 * np.random.randn(300)
    points = np.stack([radius * np.sin(angle), radius * np.cos(angle)], axis=1).astype(np.float32)
    order = np.random.permutation(300)
    return points[order], arm[order]


class Spiral(Dataset):
    def prepare(self) -> None:
        self.data, self.label = get_spiral(self.train)


class SinCurve(Dataset):
    """A noisy sine for training and a cosine for testing. Each value is labelled with the next."""

    def prepare(self) -> None:
        angles = np.linspace(0, 2 * np.pi, 1000)
        noise = np.random.uniform(-0.05, 0.05, angles.shape)
        values = (np.sin(angles) + noise if self.train else np.cos(angles))[:, None]
        self.data, self.label = values[:-1], values[1:]


class _Pictures(Dataset):
    """One of `bibun.data`'s image sets, with its bytes as `data`."""

    source: type[images.ImageDataset]

    def prepare(self) -> None:
        found = self.source(utils.cache_dir, self.train, download=True)
        self.data, self.label = found.data, found.targets

    def show(self, row: int = 10, col: int = 10) -> None:
        """Show a grid of pictures chosen at random."""
        from matplotlib import pyplot

        chosen = self.data[np.random.randint(len(self.data), size=(row, col))]
        grid = np.block([list(line) for line in chosen]).transpose(1, 2, 0)
        pyplot.imshow(grid, cmap="gray", interpolation="nearest")
        pyplot.axis("off")
        pyplot.show()


class MNIST(_Pictures):
    """Handwritten digits (LeCun, Cortes and Burges). With `transform=None`, bytes of shape (1, 28, 28)."""

    source = images.MNIST

    def __init__(self, train: bool = True, transform: Transform = _FLAT_FRACTIONS, target_transform: Transform = None):
        super().__init__(train, transform, target_transform)

    @staticmethod
    def labels() -> dict[int, str]:
        return dict(enumerate(images.MNIST.classes))


class CIFAR10(_Pictures):
    """Small colour pictures in 10 classes (Krizhevsky). With `transform=None`, bytes of shape (3, 32, 32)."""

    source = images.CIFAR10

    def __init__(self, train: bool = True, transform: Transform = _CIFAR_SCALING, target_transform: Transform = None):
        super().__init__(train, transform, target_transform)

    @staticmethod
    def labels() -> dict[int, str]:
        return dict(enumerate(images.CIFAR10.classes))


class _CoarseCIFAR100(images.CIFAR100):
    classes = tuple(map(str, range(20)))
    _names = "coarse_label_names.txt"
    _label_column = 0


class CIFAR100(_Pictures):
    """Small colour pictures (Krizhevsky), with 100 "fine" labels or 20 "coarse" ones."""

    def __init__(
        self,
        train: bool = True,
        transform: Transform = _CIFAR_SCALING,
        target_transform: Transform = None,
        label_type: str = "fine",
    ) -> None:
        self.label_type, self.source = label_type, _cifar100(label_type)
        super().__init__(train, transform, target_transform)

    @staticmethod
    def labels(label_type: str = "fine") -> dict[int, str]:
        """The names come with the pictures, so this may download them."""
        return dict(enumerate(_cifar100(label_type)(utils.cache_dir, train=False, download=True).classes))


def _cifar100(label_type: str) -> type[images.ImageDataset]:
    if label_type not in ("fine", "coarse"):
        raise ValueError(f"label_type must be 'fine' or 'coarse', but it is {label_type!r}.")
    return images.CIFAR100 if label_type == "fine" else _CoarseCIFAR100


class ImageNet(Dataset):
    """Only the names of the classes are available."""

    LABELS_PATH = (
        "https://gist.githubusercontent.com/yrevar/942d3a0ac09ec9e5eb3a/raw/"
        "238f720ff059c1f82f368259d1ca4ffa5dd8f9f5/imagenet1000_clsidx_to_labels.txt"
    )

    def prepare(self) -> None:
        raise NotImplementedError("ImageNet's pictures cannot be downloaded; only ImageNet.labels() is available.")

    @staticmethod
    def labels() -> dict[int, str]:
        path = Path(utils.get_file(ImageNet.LABELS_PATH))
        try:
            return dict(ast.literal_eval(path.read_text(encoding="utf-8")))
        except (SyntaxError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a table of labels; delete it and fetch it again.") from error

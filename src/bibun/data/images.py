"""MNIST, Fashion-MNIST, CIFAR-10 and CIFAR-100, from a folder or a checked download."""

import gzip
import math
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

import numpy as np

from bibun.data import downloads
from bibun.data.datasets import Dataset, default_collate, rows
from bibun.system import cache_folder

_MOST_BYTES, _MOST_MEMBERS = 1 << 30, 10_000


class ImageDataset(Dataset):
    """A sample is a float32 image in [0, 1], of shape (channels, height, width), and an int64 label.

    `root` is a folder that holds the files; without one, they are downloaded to the user's cache. `download=True`
    fetches what `root` lacks, from `mirror` if that is given. The transforms are called on one sample at a time.
    """

    url: ClassVar[str]
    checksums: ClassVar[dict[str, str]]
    classes: Sequence[str]
    data: np.ndarray
    """The images as uint8."""
    targets: np.ndarray

    def __init__(
        self,
        root: str | os.PathLike[str] | None = None,
        train: bool = True,
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        download: bool | None = None,
        *,
        mirror: str | None = None,
    ) -> None:
        self.root = cache_folder() if root is None else Path(root).expanduser()
        self.train, self.transform, self.target_transform = train, transform, target_transform
        self._may_download, self._mirror = root is None if download is None else download, mirror or self.url
        self.data, labels = self._read()
        if labels.size and labels.max() >= len(self.classes):
            raise ValueError(
                f"the files in {self.root} have label {labels.max()}, but {type(self).__name__} has "
                f"{len(self.classes)} classes; they are corrupt, or belong to another data set."
            )
        self.targets = labels.astype(np.int64)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        if isinstance(index, slice) or np.ndim(index):
            return self.read_batch(np.arange(len(self))[index])
        image, label = _scaled(self.data[index]), self.targets[index]
        return (
            image if self.transform is None else self.transform(image),
            label if self.target_transform is None else self.target_transform(label),
        )

    def read_batch(self, indices: np.ndarray) -> tuple[Any, Any]:
        if self.transform is None and self.target_transform is None:
            return _scaled(rows(self.data, indices)), np.asarray(self.targets)[indices]
        return default_collate([ImageDataset.__getitem__(self, index) for index in indices.tolist()])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self)} {'training' if self.train else 'test'} images from {self.root})"

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def _find(self, folder: str, *names: str) -> Path | None:
        paths = (base / name for base in (self.root / folder, self.root) for name in names)
        return next((path for path in paths if path.is_file()), None)

    def _download(self, folder: str, name: str, advice: str = "") -> Path:
        if not self._may_download:
            raise FileNotFoundError(
                f"{self.root} holds no {name}, packed or unpacked. Name the folder that does; or, to download it, "
                f"name no folder or pass download=True.{advice}"
            )
        return downloads.download(f"{self._mirror.rstrip('/')}/{name}", self.checksums[name], self.root / folder / name)


class MNIST(ImageDataset):
    """70,000 handwritten digits of 28 × 28 pixels (LeCun, Cortes and Burges)."""

    url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    }
    classes: Sequence[str] = tuple("0123456789")
    _folder = "MNIST/raw"  # Where torchvision keeps them, so that one download serves both.

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        part = "train" if self.train else "t10k"
        images, labels = self._idx(f"{part}-images", 3), self._idx(f"{part}-labels", 1)
        if len(images) != len(labels):
            raise ValueError(f"{self.root} has {len(images)} {part} images but {len(labels)} labels; fetch them again.")
        return images[:, None], labels

    def _idx(self, stem: str, axes: int) -> np.ndarray:
        name = f"{stem}-idx{axes}-ubyte"
        path = self._find(self._folder, f"{name}.gz", name, f"{stem}.idx{axes}-ubyte")
        return read_idx(path or self._download(self._folder, f"{name}.gz"), axes)


class FashionMNIST(MNIST):
    """70,000 pictures of clothes of 28 × 28 pixels (Xiao, Rasul and Vollgraf, of Zalando Research)."""

    url = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
    checksums: ClassVar[dict[str, str]] = {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    }
    classes = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
    _folder = "FashionMNIST/raw"


class CIFAR10(ImageDataset):
    """60,000 colour pictures of 32 × 32 pixels in 10 classes (Krizhevsky), in the binary version."""

    url = "https://www.cs.toronto.edu/~kriz/"
    checksums: ClassVar[dict[str, str]] = {
        "cifar-10-binary.tar.gz": "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
    }
    classes: Sequence[str] = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
    _folder = "cifar-10-batches-bin"
    _training: Sequence[str] = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
    _test: Sequence[str] = ("test_batch.bin",)
    _names = "batches.meta.txt"
    _label_bytes, _label_column = 1, 0

    def _read(self) -> tuple[np.ndarray, np.ndarray]:
        needed = self._training if self.train else self._test
        wanted = [*needed, self._names]
        paths = {name: path for name in wanted if (path := self._find(self._folder, name))}
        if all(name in paths for name in needed):
            _within_limit(self.root, sum(path.stat().st_size for path in paths.values()))
            source, files = paths[needed[0]].parent, {name: path.read_bytes() for name, path in paths.items()}
        else:
            (archive,) = self.checksums
            advice = " The Python version of CIFAR is a pickle, which bibun does not read."
            source = self._find("", archive, archive.removesuffix(".gz")) or self._download("", archive, advice)
            files = _members(source, wanted)
        width = self._label_bytes + 3 * 32 * 32
        for name in needed:
            if not (size := len(files.get(name, b""))) or size % width:
                raise ValueError(f"{name} in {source} has {size} bytes, not a whole number of {width}-byte records.")
        if len(names := files.get(self._names, b"").decode(errors="replace").split()) == len(self.classes):
            self.classes = tuple(names)
        records = [np.frombuffer(files[name], np.uint8).reshape(-1, width) for name in needed]
        images = np.concatenate([part[:, self._label_bytes :] for part in records]).reshape(-1, 3, 32, 32)
        return images, np.concatenate([part[:, self._label_column] for part in records])


class CIFAR100(CIFAR10):
    """60,000 colour pictures of 32 × 32 pixels (Krizhevsky), in the binary version, with the 100 fine labels."""

    checksums: ClassVar[dict[str, str]] = {
        "cifar-100-binary.tar.gz": "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
    }
    classes = tuple(map(str, range(100)))  # The names come with the files.
    _folder = "cifar-100-binary"
    _training, _test, _names = ("train.bin",), ("test.bin",), "fine_label_names.txt"
    _label_bytes, _label_column = 2, 1


def read_idx(path: Path, axes: int) -> np.ndarray:
    """The unsigned bytes of an IDX file, which may be gzipped."""
    try:
        with path.open("rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            head = file.read(4 + 4 * axes)
            if head[:4] != bytes([0, 0, 8, axes]) or len(head) < 4 + 4 * axes:
                raise ValueError(f"{path} is not an IDX file of bytes with {axes} axes: it starts with {head[:8]!r}.")
            shape = np.frombuffer(head, ">u4", axes, 4).tolist()
            size = _within_limit(path, math.prod(shape))
            content = file.read(size + 1)  # No more than this is unpacked, however much there is.
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or corrupt ({error}); delete it and fetch it again.") from error
    if len(content) != size:
        raise ValueError(
            f"{path} is truncated or corrupt: it has {len(content) if len(content) < size else 'too many'} bytes "
            f"for shape {tuple(shape)}; delete it and fetch it again."
        )
    return np.frombuffer(content, np.uint8).reshape(shape).copy()


def _within_limit(path: Path, size: int) -> int:
    if size > _MOST_BYTES:
        raise ValueError(f"{path} is corrupt, or too large: it unpacks to {size} bytes, and the limit is 1 GiB.")
    return size


def _members(archive: Path, names: Sequence[str]) -> dict[str, bytes]:
    """Read files out of an archive, without unpacking it onto the disk."""
    import tarfile

    try:
        with tarfile.open(archive) as tar:
            found, total = {}, 0
            for count, member in enumerate(tar, 1):
                if count > _MOST_MEMBERS:
                    raise ValueError(
                        f"{archive} is not this data set: it holds over {_MOST_MEMBERS:,} files, the limit."
                    )
                total = _within_limit(archive, total + member.size)
                if (name := PurePosixPath(member.name).name) in names and (file := tar.extractfile(member)):
                    found[name] = file.read()
            while rest := tar.fileobj.read(1 << 20):  # gzip checks its checksum only on reaching the end.
                total = _within_limit(archive, total + len(rest))
            return found
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error, MemoryError) as error:
        raise ValueError(f"{archive} is truncated or corrupt ({error}); delete it and fetch it again.") from error


def _scaled(pixels: np.ndarray) -> np.ndarray:
    scaled = pixels.astype(np.float32)
    scaled /= 255
    return scaled

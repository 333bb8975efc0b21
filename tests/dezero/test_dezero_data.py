import functools
import gzip
import hashlib
import http.server
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bibun import dezero
from bibun.dezero import datasets, utils
from bibun.dezero import transforms as T


class Counting(dezero.Dataset):
    def prepare(self):
        self.data, self.label = np.arange(7.0)[:, None], np.arange(7)


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (folder := tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def cache(served, monkeypatch):
    for source in (datasets.images.MNIST, datasets.images.CIFAR10):
        monkeypatch.setattr(source, "url", served[1])
    (folder := Path(utils.cache_dir)).mkdir()
    return folder


def test_loaders_draw_and_walk_as_the_book_says():
    loader = dezero.DataLoader(Counting(transform=lambda x: -x), 3)
    epochs = [list(loader), list(loader)]
    np.random.seed(0)
    for batches in epochs:
        assert [len(x) for x, _ in batches] == [3, 3, 1] and all(np.array_equal(-x[:, 0], t) for x, t in batches)
        assert np.array_equal(np.concatenate([t for _, t in batches]), np.random.permutation(7))
    assert [t.tolist() for _, t in dezero.SeqDataLoader(Counting(), 3)] == [[0, 2, 4], [1, 3, 5], [2, 4, 6]]


def test_the_sine_curve_draws_noise_for_both_parts():
    test, train, angles = datasets.SinCurve(train=False), datasets.SinCurve(), np.linspace(0, 2 * np.pi, 1000)
    np.random.seed(0)
    noise = np.random.uniform(-0.05, 0.05, (2, 1000))[1]
    assert len(train) == 999 and train[0][0].shape == (1,) and test[4][1] == test[5][0] == np.cos(angles[5])
    np.testing.assert_allclose(train.data[:, 0], (np.sin(angles) + noise)[:-1])


def test_mnist_uses_the_files_that_dezero_left(cache):
    pixels = np.random.randint(256, size=(2, 28, 28), dtype=np.uint8)
    for stem, array in (("images-idx3", pixels), ("labels-idx1", np.uint8([7, 2]))):
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        (cache / f"train-{stem}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    x, t = datasets.MNIST()[1]
    assert t == 2 and x.dtype == np.float32 and np.array_equal(x, pixels[1].ravel() / np.float32(255))
    assert np.array_equal(datasets.MNIST(transform=None)[0][0], pixels[:1])
    with pytest.raises(OSError, match="could not download"):
        datasets.MNIST(train=False)


def test_cifar100_has_both_kinds_of_label(cache):
    records = np.random.randint(20, size=(3, 3074), dtype=np.uint8)
    (cache / "train.bin").write_bytes(records.tobytes())
    assert np.array_equal(datasets.CIFAR100(label_type="coarse").label, records[:, 0])
    x, t = datasets.CIFAR100(transform=None)[2]
    assert t == records[2, 1] and np.array_equal(x.ravel(), records[2, 2:])


def test_get_file_downloads_once_and_leaves_nothing_when_it_fails(served, cache, monkeypatch):
    folder, url = served
    with pytest.raises(OSError, match="could not download"):
        utils.get_file(f"{url}/labels.txt")
    with pytest.raises(ValueError, match="no folder"):
        utils.get_file(f"{url}/labels.txt", "../labels.txt")
    assert not list(cache.iterdir())
    (folder / "labels.txt").write_text("{0: 'tench',\n 1: 'goldfish'}")
    assert utils.get_file(f"{url}/labels.txt") == str(cache / "labels.txt")
    (folder / "labels.txt").unlink()
    monkeypatch.setattr(datasets.ImageNet, "LABELS_PATH", f"{url}/labels.txt")
    assert datasets.ImageNet.labels() == {0: "tench", 1: "goldfish"}


def test_transforms():
    pixels = np.random.randint(256, size=(3, 6, 8), dtype=np.uint8)
    steps = T.Compose([T.ToPIL(), T.Convert("BGR"), T.CenterCrop((4, 2)), T.ToArray(), T.Normalize([1, 2, 3], 2)])
    x = steps(pixels)
    assert x.dtype == np.float32 and np.array_equal(x, (pixels[::-1, 2:4, 2:6] - np.c_[1:4][..., None]) / 2)
    grey = T.Compose([T.Resize(3), T.ToArray(), T.ToInt(), T.Flatten()])(Image.new("L", (9, 9), 5))
    assert grey.dtype == int and grey.tolist() == [5] * 9


def serve_archive(folder, monkeypatch, source, files):
    (name,) = source.checksums
    with tarfile.open(folder / name, "w:gz") as archive:
        for member, content in files.items():
            Path(member).write_bytes(content)
            archive.add(member, f"inside/{member}")
    monkeypatch.setitem(source.checksums, name, hashlib.sha256((folder / name).read_bytes()).hexdigest())


def test_cifar10_is_downloaded_scaled_and_shown(served, cache, monkeypatch):
    from matplotlib import pyplot

    records = np.random.randint(10, size=(5, 3073), dtype=np.uint8)
    files = {f"data_batch_{number}.bin": record.tobytes() for number, record in enumerate(records, 1)}
    serve_archive(served[0], monkeypatch, datasets.images.CIFAR10, files)
    pictures, pixels = datasets.CIFAR10(), records[:, 1:].reshape(5, 3, 32, 32)
    x, t = pictures[3]
    assert x.dtype == np.float32 and np.array_equal(x, (pixels[3] - 0.5) / 0.5) and t == records[3, 0]
    assert len(pictures) == 5 and datasets.CIFAR10.labels()[9] == "truck"

    pyplot.switch_backend("Agg")
    monkeypatch.setattr(pyplot, "show", lambda: None)
    for data in (pixels, pixels[:, :1]):
        pictures.data = data
        np.random.seed(1)
        pictures.show(2, 3)
        shown = np.atleast_3d(pyplot.gci().get_array())
        pyplot.close()
        np.random.seed(1)
        last = data[np.random.randint(5, size=6)[-1]]
        assert shown.shape[:2] == (64, 96) and np.array_equal(shown[32:, 64:], last.transpose(1, 2, 0))


def test_cifar100_reads_labels_and_their_names_from_the_archive(served, cache, monkeypatch):
    records = np.random.randint(20, size=(3, 3074), dtype=np.uint8)
    names = {kind: [f"{kind}_{n}" for n in range(count)] for kind, count in (("fine", 100), ("coarse", 20))}
    files = {f"{kind}_label_names.txt": "\n".join(each).encode() for kind, each in names.items()}
    serve_archive(served[0], monkeypatch, datasets.images.CIFAR100, files | {"test.bin": records.tobytes()})
    assert datasets.CIFAR100.labels() == dict(enumerate(names["fine"]))
    assert datasets.CIFAR100.labels("coarse") == dict(enumerate(names["coarse"]))
    assert np.array_equal(datasets.CIFAR100(train=False, label_type="coarse").label, records[:, 0])

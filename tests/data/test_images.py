import functools
import gzip
import hashlib
import http.server
import shutil
import tarfile
import threading

import numpy as np
import pytest
from made_up_images import write_idx_files

from bibun import data


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A folder, and the local address that serves it."""
    (folder := tmp_path / "served").mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield folder, f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def trust(kind, folder, monkeypatch):
    sums = {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in kind.checksums}
    monkeypatch.setattr(kind, "checksums", sums)


def write_cifar(kind, root):
    """Returns the archive, and the records that each of its files holds."""
    ten = kind is data.CIFAR10
    (folder := root / ("cifar-10-batches-bin" if ten else "cifar-100-binary")).mkdir()
    records = np.random.default_rng(0).integers(0, 10, (3, 3073 if ten else 3074), np.uint8)
    for name in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if ten else ["train", "test"]:
        records.tofile(folder / f"{name}.bin")
    (folder / "fine_label_names.txt").write_text("".join(f"thing{n}\n" for n in range(100)))
    base = root / ("cifar-10-binary" if ten else "cifar-100-binary")
    return shutil.make_archive(base, "gztar", root, folder.name), records


@pytest.mark.parametrize("packed", [True, False])
def test_idx_files_load_from_a_folder(tmp_path, packed):
    images, labels = write_idx_files(tmp_path)
    for path in [] if packed else list(tmp_path.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    dataset = data.FashionMNIST(tmp_path, train=False)
    ((x, y),) = data.DataLoader(dataset, 12)
    np.testing.assert_array_equal(x, images[:, None].astype(np.float32) / 255, strict=True)
    np.testing.assert_array_equal(y, labels.astype(np.int64), strict=True)
    np.testing.assert_equal(dataset[3], (x[3], 3))


def test_transforms_see_one_sample(tmp_path):
    write_idx_files(tmp_path)
    x, y = next(iter(data.DataLoader(data.MNIST(tmp_path, True, np.ravel, lambda label: label + 1), 2)))
    assert x.shape == (2, 784) and list(y) == [1, 2]


@pytest.mark.parametrize("kind", [data.CIFAR10, data.CIFAR100])
@pytest.mark.parametrize("source", ["folder", "download"])
def test_cifar(kind, source, server, tmp_path, monkeypatch):
    folder, address = server
    _, records = write_cifar(kind, folder)
    trust(kind, folder, monkeypatch)
    root = folder if source == "folder" else tmp_path / "new"
    training, test = (kind(root, train, download=source == "download", mirror=address) for train in (True, False))
    assert (len(training), len(test)) == (15 if kind is data.CIFAR10 else 3, 3)
    assert test.data[2, 1, 5, 7] == records[2, -3072 + 1024 + 5 * 32 + 7]
    np.testing.assert_array_equal(test.data.reshape(3, -1), records[:, -3072:])
    np.testing.assert_array_equal(test.targets, records[:, -3073])
    assert test.classes[3] == ("cat" if kind is data.CIFAR10 else "thing3")


def test_a_download_happens_once_and_shows_progress(server, tmp_path, monkeypatch, capsys):
    folder, address = server
    images, _ = write_idx_files(folder)
    trust(data.MNIST, folder, monkeypatch)
    monkeypatch.setattr(data.images, "cache_folder", lambda: tmp_path / "cache")
    np.testing.assert_array_equal(data.MNIST(mirror=address).data[:, 0], images)
    printed = capsys.readouterr()
    assert "kB" in printed.err and not printed.out
    shutil.rmtree(folder)
    assert len(data.MNIST(mirror=address)) == 12
    with pytest.raises(OSError, match=r"could not download.*404"):  # MNIST's files do not pass for Fashion-MNIST's.
        data.FashionMNIST(mirror=address)


def test_a_download_with_the_wrong_checksum_is_not_kept(server, tmp_path):
    folder, address = server
    write_idx_files(folder)
    with pytest.raises(ValueError, match="SHA256"):
        data.MNIST(tmp_path / "new", download=True, mirror=address)
    assert not [path for path in (tmp_path / "new").rglob("*") if path.is_file()]


def test_a_folder_without_the_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="download=True"):
        data.CIFAR10(tmp_path)


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:-20], lambda raw: gzip.decompress(raw)[:-1], lambda raw: b"<html>", lambda raw: b""]
)
def test_a_damaged_idx_file_is_named(tmp_path, damage):
    write_idx_files(tmp_path)
    path = tmp_path / "train-images-idx3-ubyte.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=path.name):
        data.MNIST(tmp_path)


def test_a_truncated_archive_is_named(tmp_path):
    archive, _ = write_cifar(data.CIFAR10, tmp_path)
    shutil.rmtree(tmp_path / "cifar-10-batches-bin")
    with open(archive, "rb+") as file:
        file.truncate(file.seek(-4, 2))
    with pytest.raises(ValueError, match=r"tar\.gz is truncated"):
        data.CIFAR10(tmp_path)


@pytest.mark.parametrize(("count", "cause"), [(1, "too many bytes"), (2**32 - 1, "limit is 1 GiB")])
def test_an_idx_file_is_unpacked_no_further_than_it_should_be(count, cause, tmp_path):
    head = bytes([0, 0, 8, 3]) + np.array([count, 28, 28], ">u4").tobytes()
    # The damaged end would be the cause if it were reached.
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(head + bytes(1 << 22))[:-8])
    with pytest.raises(ValueError, match=cause):
        data.MNIST(tmp_path)


def test_an_archive_that_claims_a_huge_member_is_refused(tmp_path):
    member = tarfile.TarInfo("data_batch_1.bin")
    member.size = 1 << 40
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(gzip.compress(member.tobuf() + bytes(1024)))
    with pytest.raises(ValueError, match="limit is 1 GiB"):
        data.CIFAR10(tmp_path)

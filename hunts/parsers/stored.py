"""Damaged checkpoints, npz files, fit results and image data sets."""

import functools
import gzip
import io
import json
import random
import struct
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose, assert_equal

import bibun as bb
from bibun import data
from bibun.fitting import FitResult

_SAVED = Path(__file__).parents[2] / "tests" / "fitting" / "saved"
_ARRAYS = {"weight": np.arange(6.0).reshape(2, 3), "mask": np.array([True, False]), "none": np.zeros((0, 2), np.int8)}
_STATE = {"model": _ARRAYS, "epoch": 3, "more": [(1.5, None, "é"), {2: np.float32(4)}]}
_WRONG = [None, True, -1, 0, 2.5, 10**30, "text", [], [[]], [1], [[1, 2], [3]], {}, {"a": 1}]


def _damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 5])):
        at = rng.randrange(len(content) or 1)
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in content[at : at + 1])
        length, new = rng.choice([(1, flipped)] * 3 + [(1, b""), (0, b"9"), (4, b"\xff" * 4), (len(content), b"")])
        content[at : at + length] = new
    return bytes(content)


def _outcome(read, expected):
    try:
        found = read()
    except ValueError:
        return "refused"
    assert_equal(found, expected)
    return "read"


@functools.cache
def _checkpoint():
    with tempfile.TemporaryDirectory() as folder:
        bb.save(_STATE, path := Path(folder, "whole"))
        return path.read_bytes()


def damaged_checkpoint(seed, folder):
    (path := folder / "damaged").write_bytes(_damaged(_checkpoint(), random.Random(seed)))
    return _outcome(lambda: bb.load(path), _STATE)


def damaged_npz(seed, folder):
    (np.savez if seed % 2 else np.savez_compressed)(whole := io.BytesIO(), **_ARRAYS)
    (path := folder / "damaged").write_bytes(_damaged(whole.getvalue(), random.Random(seed)))
    return _outcome(lambda: bb.load(path), _ARRAYS)


def damaged_fit_result(seed, folder):
    """One entry is lost or replaced. What still opens must be usable, and have the values that were fitted."""
    rng = random.Random(seed)
    text = (_SAVED / f"version1_{rng.choice(['fit', 'batch', 'peaks'])}.json").read_text()
    whole, saved = json.loads(text), json.loads(text)
    holder, key = saved, rng.choice(["state"] * 30 + list(saved))
    while holder[key] and isinstance(holder[key], dict | list) and rng.random() < (0.98 if key == "state" else 0.5):
        holder = holder[key]
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(_WRONG)
    try:
        result = FitResult.from_json(json.dumps(saved), lambda x, slope, offset: slope * x + offset)
    except ValueError:
        return "refused"
    with np.errstate(all="ignore"):
        assert repr(result) and result.to_json() and result.to_rows()
    for part in ("values", "stderr"):
        for name, expected in whole[part].items():
            assert_allclose(getattr(result, part)[name], np.array(expected, float), rtol=1e-5, err_msg=f"{key}")
    return "read"


def damaged_images(seed, folder):
    """Packed files, since only those have a checksum."""
    rng, pixels = random.Random(seed), (np.arange(2 * 3073) % 7).astype(np.uint8).reshape(2, -1)
    if seed % 2:
        for name, array in (("images", pixels[:, :784].reshape(2, 28, 28)), ("labels", pixels[:, 0])):
            whole = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()
            packed = gzip.compress(whole, mtime=0)
            packed = _damaged(packed, rng) if (name == "images") == (seed % 4 == 1) else packed
            (folder / f"t10k-{name}-idx{array.ndim}-ubyte.gz").write_bytes(packed)
        kind, images = data.MNIST, pixels[:, :784].reshape(2, 1, 28, 28)
    else:
        with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
            member = tarfile.TarInfo("batches/test_batch.bin")
            member.size = pixels.size
            tar.addfile(member, io.BytesIO(pixels.tobytes()))
        (folder / "cifar-10-binary.tar.gz").write_bytes(_damaged(gzip.compress(archive.getvalue(), mtime=0), rng))
        kind, images = data.CIFAR10, pixels[:, 1:].reshape(2, 3, 32, 32)

    def read():
        found = kind(folder, train=False)
        return found.data, found.targets

    return _outcome(read, (images, pixels[:, 0]))

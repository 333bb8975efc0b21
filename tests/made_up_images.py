"""Small IDX files of made-up pictures, for the tests of data sets and of the examples."""

import gzip
import struct

import numpy as np


def write_idx_files(folder, count=12):
    """Returns the images and labels, which both parts share. Label k is a bright row at height 2k."""
    labels = (np.arange(count) % 10).astype(np.uint8)
    images = np.random.default_rng(0).integers(0, 60, (count, 28, 28), np.uint8)
    images[np.arange(count), 2 * labels] = 255
    for part in ("train", "t10k"):
        for name, array in (("images", images), ("labels", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            (folder / f"{part}-{name}-idx{array.ndim}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    return images, labels

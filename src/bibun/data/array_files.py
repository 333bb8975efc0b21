"""Reads named arrays from safetensors and npz files, whatever their suffix, and refuses pickles."""

import zipfile
from pathlib import Path

import numpy as np

STORABLE = {
    "BOOL": "bool",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
MAX_UNPACKED = 16 << 30
_PICKLES = (
    "bibun never unpickles, as that can run any code. If you trust the file, convert it in PyTorch with "
    'safetensors.torch.save_file(torch.load(path), "model.safetensors").'
)


def read_arrays(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata."""
    with path.open("rb") as file:
        head = file.read(64)
    if head[8:9] == b"{":
        return _read_safetensors(path)
    if head.startswith(b"PK"):
        return _read_npz(path), {}
    if len(head) <= 8 and not head.endswith(b"."):
        raise ValueError(f"{path} is empty or truncated: it has {len(head)} bytes.")
    if head.startswith(b"\x80") and head[1:2] in b"\x02\x03\x04\x05":
        raise ValueError(f"{path} is a pickle. {_PICKLES}")
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`.")
    if head.startswith(b'{"format": "bibun.fit"'):
        raise ValueError(f"{path} is the result of a fit; give its text to bb.fitting.FitResult.from_json.")
    if head.startswith(b"\x93NUMPY"):
        raise ValueError(f"{path} is a single .npy array; read it with np.load, unless it is a pickled object array.")
    raise ValueError(
        f"{path} is neither safetensors nor npz: it is corrupt, a pickle or another format ({head[:12]!r})."
    )


def _read_safetensors(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    import safetensors

    try:
        with safetensors.safe_open(path, "np") as file:
            metadata, names = file.metadata() or {}, file.keys()
            kinds = {name: file.get_slice(name).get_dtype() for name in names}
            for name, kind in kinds.items():
                if kind not in STORABLE and kind != "BF16":
                    raise ValueError(f"{name!r} in {path} has dtype {kind}, which bibun cannot read; save it as F32.")
            # Where safetensors itself runs out of memory it panics, which no `except Exception` catches.
            np.empty(path.stat().st_size, np.uint8)
            arrays = {name: file.get_tensor(name) for name in names if kinds[name] != "BF16"}
        if len(arrays) < len(names):
            content = path.read_bytes()
            np.empty(len(content), np.uint8)  # As above.
            entries = safetensors.deserialize(content)
            del content
            # NumPy has no bfloat16, but one is the upper half of a float32.
            for name, raw in entries:
                if name not in arrays:
                    widened = np.left_shift(np.frombuffer(raw["data"], "<u2"), 16, dtype=np.uint32)
                    arrays[name] = widened.view(np.float32).reshape(raw["shape"])
    except MemoryError:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes, and its arrays do not fit in memory.") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is a truncated or corrupt safetensors file: {error}") from error
    return {name: arrays[name] for name in names}, metadata


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            others = [entry.filename for entry in entries if not entry.filename.endswith(".npy")]
            if not others:
                _check_directory(entries)
                return {entry.filename.removesuffix(".npy"): _read_entry(archive, entry) for entry in entries}
    except MemoryError as error:
        raise ValueError(f"{path} is corrupt, or its arrays are larger than the memory: {error}") from error
    except _TooLarge as error:
        limit = MAX_UNPACKED >> 30
        raise ValueError(f"{path} unpacks to {error} bytes, and the limit is {limit} GiB; use safetensors.") from None
    except _PickledEntry as error:
        raise ValueError(f"{error} in {path} is an object array, and bibun never unpickles.") from error
    except Exception as error:  # Damage surfaces as errors of zipfile, zlib, tokenize and NumPy alike.
        raise ValueError(f"{path} is a truncated or corrupt npz file: {error}") from error
    if any(member.endswith(".pkl") for member in others):
        raise ValueError(f"{path} is a PyTorch pickle. {_PICKLES}")
    raise ValueError(f"{path} is a zip archive but not an npz file: it holds {others[0]!r}.")


class _PickledEntry(Exception):
    pass


class _TooLarge(Exception):
    pass


def _check_directory(entries: list[zipfile.ZipInfo]) -> None:
    # zipfile does not notice when a damaged length makes one entry of the directory swallow the next.
    if any(b"PK\x01\x02" in entry.comment + entry.extra for entry in entries):
        raise ValueError("its directory hides an entry")
    if len({entry.filename for entry in entries}) < len(entries):
        raise ValueError("two of its arrays have one name")
    # zipfile unpacks the other methods with no bound on memory.
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise ValueError("it is compressed by a method that NumPy does not write")
    if (packed := sum(entry.file_size for entry in entries if entry.compress_type)) > MAX_UNPACKED:
        raise _TooLarge(packed)
    # Asking for all the memory at once touches none of it, and fails before anything has been unpacked.
    np.empty(sum(entry.file_size for entry in entries), np.uint8)


def _read_entry(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> np.ndarray:
    with archive.open(entry) as stream:
        try:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        except ValueError as error:
            if str(error).startswith("Object arrays"):
                raise _PickledEntry(repr(entry.filename.removesuffix(".npy"))) from error
            raise
        if stream.read(1):  # Reaching the end is also what makes zipfile compare the checksum.
            raise ValueError(f"{entry.filename} is longer than its header says")
    return array

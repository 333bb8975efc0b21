"""Keeps machine code on disk between processes. A cache that cannot be read or written only costs time."""

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

from bibun.system import cache_folder, is_private, make_private

LIMIT = 128 * 1024 * 1024
"""Beyond this many bytes, the entries that were used longest ago go."""
_SUFFIX = ".bibun-code"
_DIGEST = 32


def folder() -> Path:
    return Path(os.environ.get("BIBUN_CACHE_DIR") or cache_folder(), "code")


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The code stored under `key`, or else what `make` gives, which is then stored."""
    return read(key) or write(key, make())


def read(key: str) -> bytes | None:
    name, path = _entry(key)
    with contextlib.suppress(OSError):
        if is_private(path.parent):  # Whoever can write there can run code as this user.
            stored = path.read_bytes()
            if stored[:_DIGEST] == _checksum(name, stored[_DIGEST:]):
                with contextlib.suppress(OSError):  # A read-only cache still serves.
                    os.utime(path)
                return stored[_DIGEST:]
    return None


def write(key: str, code: bytes) -> bytes:
    name, path = _entry(key)
    with contextlib.suppress(OSError):
        with contextlib.suppress(FileExistsError):
            path.parent.mkdir(0o700, parents=True)
            make_private(path.parent)  # On Windows, older Pythons ignore the mode.
        if is_private(path.parent):
            draft = path.with_name(f"{name}.{os.getpid()}.{threading.get_ident()}{_SUFFIX}")
            try:
                draft.write_bytes(_checksum(name, code) + code)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            if name.startswith("0"):  # Listing a full cache takes longer than compiling, so do it now and then.
                trim(path.parent)
    return code


def trim(directory: Path) -> None:
    with os.scandir(directory) as listing:  # On Windows a listing has each file's status, which is slow to ask for.
        entries = [(entry.stat(), entry.path) for entry in listing if entry.name.endswith(_SUFFIX)]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > LIMIT:
            Path(path).unlink(missing_ok=True)


def _entry(key: str) -> tuple[str, Path]:
    name = hashlib.sha256(key.encode()).hexdigest()
    return name, folder() / (name + _SUFFIX)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()

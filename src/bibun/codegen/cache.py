"""Keeps machine code on disk between processes. A cache that cannot be read or written only costs time."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

LIMIT = 128 * 1024 * 1024
"""Beyond this many bytes, the entries that were used longest ago go."""
_SUFFIX = ".bibun-code"
_DIGEST = 32


def folder() -> Path:
    if chosen := os.environ.get("BIBUN_CACHE_DIR"):
        return Path(chosen, "code")
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(default), "bibun", "code")


def fetch(key: str, make: Callable[[], bytes]) -> bytes:
    """The code stored under `key`, or else what `make` gives, which is then stored."""
    return read(key) or write(key, make())


def read(key: str) -> bytes | None:
    name, path = _entry(key)
    with contextlib.suppress(OSError):
        if _is_private(path.parent):
            stored = path.read_bytes()
            if stored[:_DIGEST] == _checksum(name, stored[_DIGEST:]):
                with contextlib.suppress(OSError):  # A read-only cache still serves.
                    os.utime(path)
                return stored[_DIGEST:]
    return None


def write(key: str, code: bytes) -> bytes:
    name, path = _entry(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(path.parent):
            draft = path.with_name(f"{name}.{os.getpid()}{_SUFFIX}")
            try:
                draft.write_bytes(_checksum(name, code) + code)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            if name.startswith("0"):  # Listing a full cache takes longer than compiling, so do it now and then.
                trim(path.parent)
    return code


def trim(directory: Path) -> None:
    entries = sorted(
        ((path.stat(), path) for path in directory.glob("*" + _SUFFIX)), key=lambda entry: -entry[0].st_mtime
    )
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > LIMIT:
            path.unlink(missing_ok=True)


def _entry(key: str) -> tuple[str, Path]:
    name = hashlib.sha256(key.encode()).hexdigest()
    return name, folder() / (name + _SUFFIX)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _is_private(directory: Path) -> bool:
    """Whoever can write here can run code as this user."""
    status = directory.stat()
    return status.st_uid == os.getuid() and not status.st_mode & 0o077

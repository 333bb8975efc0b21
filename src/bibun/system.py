"""All that differs between Linux, macOS and Windows, and between builds of Python."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

IS_FREE_THREADED = "free-threading" in sys.version
"""Whether this build of Python can run without the GIL."""
THREADS_INHERIT_CONTEXT = bool(getattr(sys.flags, "thread_inherit_context", False))
"""Whether a new thread starts with a copy of its maker's context variables, as it does in free-threaded builds."""
_MAP_NORESERVE = 0x4000
_SPELLINGS = {"±": "+/-", "µ": "u", "×": "x", "Σ": "sum"}


def cache_folder() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("bibun", appauthor=False)


def printable(text: str) -> str:
    """The text, with what the standard output cannot encode spelled out or escaped.

    On Windows, output that goes to a pipe or a file is in the region's code page.
    """
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    spellings = {ord(sign): spelling for sign, spelling in _SPELLINGS.items() if not sign.encode(encoding, "ignore")}
    return text.translate(spellings).encode(encoding, "backslashreplace").decode(encoding)


def on_fork(**handlers: Callable[[], Any]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


def usable_cores(process: int = 0) -> int:
    """Of this process by default. A Mac's efficiency cores are left out, as the others would wait for their share."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(process))
    performance_cores = _sysctl("hw.perflevel0.logicalcpu") if sys.platform == "darwin" else 0
    return performance_cores or getattr(os, "process_cpu_count", os.cpu_count)() or 1


def second_level_cache() -> int:
    """The bytes that a core has of it, or zero where the system does not say."""
    if sys.platform == "darwin":
        return _sysctl("hw.perflevel0.l2cachesize") // max(_sysctl("hw.perflevel0.cpusperl2"), 1)
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n")) * 1024
    return 0


def _sysctl(name: str) -> int:
    """Zero if the kernel has no such value."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    ctypes.pythonapi.sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def reservable_bytes() -> int:
    """How much to `reserve` for an array that may need any amount: half of the memory, where that costs nothing."""
    if sys.platform == "win32":  # It counts unused pages against the page file.
        return 1 << 30
    import resource

    most, limit = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2, resource.getrlimit(resource.RLIMIT_AS)[0]
    return most if limit == resource.RLIM_INFINITY else min(most, limit // 16)


def reserve(size: int) -> mmap.mmap:
    """Zeros whose pages take no memory until they are used, and may add up to more than there is."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    if sys.platform != "linux":
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    with contextlib.suppress(OSError):  # A kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def core_quota() -> float:
    """The cores' worth of time that a Linux container allows."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        paths = [Path("/sys/fs/cgroup", name) for name in names]
        if all(os.access(path, os.R_OK) for path in paths):
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdecimal():
                return int(quota) / int(period)
    return math.inf


def admits_only(descriptor: str, user: str) -> bool:
    """Whether a Windows security descriptor, in SDDL, leaves out all but this user and those who rule the machine."""
    # The system, the administrators, the built-in administrator, and two names for the owner.
    trusted = {user, "SY", "BA", "LA", "OW", "CO"}
    parts = re.fullmatch(r"O:([\w-]+)D:(?:P|AI|AR)*((?:\([^()]*\))*)", descriptor)
    if parts is None:  # As on a disk that keeps no permissions.
        return False
    entries = [entry.split(";") for entry in re.findall(r"\((.*?)\)", parts[2])]
    return trusted >= {parts[1], *(entry[5] for entry in entries if entry[0] != "D")}


if sys.platform == "win32":
    YIELD_CORE = "SwitchToThread"
    SHORT_SLEEP = "Sleep", 1

    _OWNER, _ACCESS_LIST = 1, 4
    _TOKEN, _TOKEN_USER = ctypes.c_void_p(-4), 1  # The first is what GetCurrentProcessToken gives.
    _IN_USE = 5, 32  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
    _DISK_HAS_NO_PERMISSIONS = 1, 50  # ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED
    _library = functools.cache(functools.partial(ctypes.WinDLL, use_last_error=True))

    def c_address(name: str) -> int:
        """Of a function of Python's C API, the C library or the system."""
        name = {"hypotf": "_hypotf"}.get(name, name)
        home = next((each for each in map(_library, ("ucrtbase", "kernel32")) if hasattr(each, name)), ctypes.pythonapi)
        return ctypes.cast(getattr(home, name), ctypes.c_void_p).value or 0

    def is_private(folder: Path) -> bool:
        return admits_only(_descriptor_of(folder, _OWNER | _ACCESS_LIST), _user())

    def make_private(folder: Path) -> None:
        set_permissions(folder, "D:P" + "".join(f"(A;OICI;FA;;;{each})" for each in (_user(), "SY", "BA")))

    def permissions(path: Path) -> Any:
        """A value to compare, or to give to `set_permissions`."""
        return _descriptor_of(path, _ACCESS_LIST)

    def set_permissions(path: Path, wanted: Any) -> None:
        with _allocated() as descriptor:
            _call("ConvertStringSecurityDescriptorToSecurityDescriptorW", wanted, 1, ctypes.byref(descriptor), None)
            _call("SetFileSecurityW", str(path), _ACCESS_LIST, descriptor)

    def replace(source: Path, target: Path) -> None:
        """Rename atomically. Virus scanners and indexers hold a file for a moment, so wait a second for its release."""
        for _ in range(20):
            try:
                return os.replace(source, target)
            except OSError as error:
                if error.winerror not in _IN_USE:
                    raise
                number = error.errno
            time.sleep(0.05)
        raise OSError(number, "it is open in another program, or protected; close it there, or choose another name")

    def _descriptor_of(path: Path, parts: int) -> str:
        size, descriptor = ctypes.c_uint32(), ctypes.create_string_buffer(1 << 17)  # Twice the longest access list.
        try:
            _call("GetFileSecurityW", str(path), parts, descriptor, len(descriptor), ctypes.byref(size))
        except OSError as error:
            if error.winerror in _DISK_HAS_NO_PERMISSIONS:
                return ""
            raise
        with _allocated() as text:
            to_text = "ConvertSecurityDescriptorToStringSecurityDescriptorW"
            _call(to_text, descriptor, 1, parts, ctypes.byref(text), None)
            return ctypes.wstring_at(text)

    @functools.cache
    def _user() -> str:
        size, record = ctypes.c_uint32(), ctypes.create_string_buffer(256)
        _call("GetTokenInformation", _TOKEN, _TOKEN_USER, record, len(record), ctypes.byref(size))
        with _allocated() as text:
            _call("ConvertSidToStringSidW", ctypes.c_void_p.from_buffer(record), ctypes.byref(text))
            return ctypes.wstring_at(text)

    def _call(name: str, *arguments: Any) -> None:
        if not getattr(_library("advapi32"), name)(*arguments):
            raise ctypes.WinError(ctypes.get_last_error())

    @contextlib.contextmanager
    def _allocated() -> Iterator[ctypes.c_void_p]:
        """A pointer for Windows to fill."""
        pointer = ctypes.c_void_p()
        try:
            yield pointer
        finally:
            _library("kernel32").LocalFree(pointer)

else:
    YIELD_CORE = "sched_yield"
    """The C function that lets another thread have this core."""
    SHORT_SLEEP = "usleep", 20
    """A C function that sleeps, and its argument."""

    replace = os.replace

    def c_address(name: str) -> int:
        """Of a function of Python's C API, the C library or the system."""
        return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0

    def is_private(folder: Path) -> bool:
        status = folder.stat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o077

    def make_private(folder: Path) -> None:
        folder.chmod(folder.stat().st_mode & ~0o077)

    def permissions(path: Path) -> Any:
        """A value to compare, or to give to `set_permissions`."""
        status = path.stat()
        return status.st_mode, status.st_gid

    def set_permissions(path: Path, wanted: Any) -> None:
        mode, group = wanted
        with contextlib.suppress(OSError):  # Only its members may give a file to a group.
            os.chown(path, -1, group)
        path.chmod(mode)

"""Each function makes a Python with the tests' requirements in a folder, to be run as `bin/python` in that folder."""

import shlex
import shutil
from pathlib import Path

from tools.platforms.packages import from_conda_forge, from_debian, from_pypi, requirements, run

_CPU_INFO = """\
processor\t: 0
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics
CPU implementer\t: 0x41
CPU part\t: 0xd0c
"""
"""A Neoverse N1. qemu would show LLVM the host's processor."""
_AS_WINDOWS_10 = """\
import winreg
winreg.SetValueEx(winreg.CreateKey(winreg.HKEY_CURRENT_USER, r"Software\\Wine"), "Version", 0, winreg.REG_SZ, "win10")
"""


def windows(folder: Path) -> None:
    """conda-forge's Python for Windows, under Debian's Wine."""
    root, home = folder / "root", folder / "windows"
    from_debian(root, "amd64", ["wine64", "libwine", "libz-mingw-w64"])
    server = root / "usr/lib/wine/wineserver"
    server.unlink()  # It is a script that looks in the system's folders.
    server.symlink_to("wineserver64")

    from_conda_forge(home, "win-64", "python=3.11")
    shutil.rmtree(home / "lib", ignore_errors=True)  # It would hide Lib, as Windows ignores case.
    # pip reads a requirement's conditions for the system that it runs on, and so leaves out the last two.
    from_pypi(home / "Lib/site-packages", "3.11", ["win_amd64"], [*requirements(), "pip", "colorama", "tzdata"])

    for place in (home, root / "usr/lib/x86_64-linux-gnu/wine/x86_64-windows"):
        shutil.copy(root / "usr/x86_64-w64-mingw32/lib/zlib1.dll", place)
    # Extensions in Rust take random bytes from a library that Wine 8 lacks. This one forwards to an older function.
    exports = folder / "bcryptprimitives.def"
    exports.write_text("LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    run("ld", "-m", "i386pep", "--shared", "--entry=0", "-o", home / "bcryptprimitives.dll", exports)

    settings = {
        "WINEPREFIX": folder / "prefix",
        "WINEDEBUG": "-all",
        "WINEPATH": home / "Library/bin",
        # Microsoft's own C library, which lies beside Python; and nothing that would open a window.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,winemenubuilder.exe,winedbg.exe=",
        "DISPLAY": "",
    }
    _write_launcher(folder, [root / "usr/lib/wine/wine64", home / "python.exe"], settings)
    # Wine 8 says that it is Windows 7, but its pipes behave as later ones do, and joblib would then hang.
    run(folder / "bin/python", "-c", _AS_WINDOWS_10, capture_output=True)


def arm(folder: Path) -> None:
    """Debian's Python for 64-bit Arm, under qemu."""
    root = folder / "root"
    from_debian(root, "arm64", ["python3", "libstdc++6"], with_dependencies=True)
    from_debian(root, "amd64", ["qemu-user-static"])
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text(_CPU_INFO)
    python = (root / "usr/bin/python3").resolve()
    (folder / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
    tags = [f"manylinux_2_{minor}_aarch64" for minor in range(17, 29)] + ["manylinux2014_aarch64"]
    site = folder / "lib" / python.name / "site-packages"
    from_pypi(site, python.name.removeprefix("python"), tags, [*requirements(), "pip"])
    qemu = [root / "usr/bin/qemu-aarch64-static", "-cpu", "max,sve=off,sme=off,pauth=off", "-L", root]
    # With -0, `sys.executable` is the launcher, and so child processes are emulated too.
    _write_launcher(folder, [*qemu, "-0", folder / "bin/python", python], {})


def native(folder: Path, python: str, *pinned: str) -> None:
    """One of conda-forge's Pythons for this machine."""
    from_conda_forge(folder / "home", "linux-64", python, "pip")
    _write_launcher(folder, [folder / "home/bin/python"], {})
    options = ["--quiet", "--no-compile", "--only-binary=:all:"]
    run(folder / "bin/python", "-m", "pip", "install", *options, *requirements(), *pinned)


def _write_launcher(folder: Path, command: list[object], settings: dict[str, object]) -> None:
    # What OpenBLAS has been told of the host's processor does not hold for an emulated one.
    words = ["env", "-u", "OPENBLAS_CORETYPE", "-u", "OPENBLAS_L2_SIZE"]
    words += [*(f"{name}={value}" for name, value in settings.items()), *map(str, command)]
    (folder / "bin").mkdir()
    (folder / "bin/python").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (folder / "bin/python").chmod(0o755)

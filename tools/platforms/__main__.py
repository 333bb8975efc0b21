"""Runs the tests on other systems and Pythons. Arguments after `--` go to pytest, in place of the usual tests."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tools.platforms import pythons
from tools.platforms.packages import PROJECT, requirements, run

_LOWEST = [each.replace(">=", "==") + ".*" for each in requirements() if each.startswith(("numpy", "llvmlite"))]
_PYTHONS: dict[str, Callable[[Path], None]] = {
    "windows": pythons.windows,
    "arm": pythons.arm,
    "free-threaded": lambda folder: pythons.native(folder, "python-freethreading=3.14"),
    "newest": lambda folder: pythons.native(folder, "python=3.15"),
    "oldest": lambda folder: pythons.native(folder, "python=3.11", *_LOWEST),
}
_SAMPLE = ["-ptools.platforms.sampling", "tests"]


class Suite(NamedTuple):
    python: str
    usual_tests: list[str]
    options: tuple[str, ...] = ()


_SUITES = {name: Suite(name, []) for name in _PYTHONS} | {
    "arm": Suite("arm", _SAMPLE),
    "apple": Suite("arm", _SAMPLE, ("-ptools.platforms.apple",)),
}


@functools.cache
def python_for(name: str, folder: Path) -> Path:
    """It is made again when the requirements have changed."""
    stamp, wanted = folder / name / "ready", "\n".join(requirements())
    if not stamp.exists() or stamp.read_text() != wanted:
        if stamp.parent.exists():
            shutil.rmtree(stamp.parent)
        stamp.parent.mkdir(parents=True)
        _PYTHONS[name](stamp.parent)
        stamp.write_text(wanted)
    return folder / name / "bin/python"


def follow(command: list[object], folder: Path, **settings: object) -> tuple[bool, str]:
    """Whether a command passed, and its last line. Wine cannot hand a Windows program a file for its output."""
    environment = os.environ | {name: str(value) for name, value in settings.items()}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    last = ""
    with subprocess.Popen(list(map(str, command)), cwd=folder, env=environment, errors="replace", **streams) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            last = line.strip() or last
    return process.returncode == 0, last


def run_tests(suite: Suite, arguments: list[str], folder: Path) -> tuple[bool, str]:
    command = [python_for(suite.python, folder), "-m", "pytest", "-q", *suite.options]
    folders = [PROJECT / "src", PROJECT]
    # Wine's drive Z: is the root. Without the letter, a path would hold only while the current folder is on that drive.
    path = ";".join(f"Z:{each}" for each in folders) if suite.python == "windows" else ":".join(map(str, folders))
    return follow([*command, *(arguments or suite.usual_tests)], PROJECT, PYTHONPATH=path)


def use_wheel(folder: Path) -> dict[str, tuple[bool, str]]:
    """Each system has a second turn, in which it also reads what those after it saved."""
    systems = {"linux": sys.executable} | {name: python_for(name, folder) for name in ("windows", "arm")}
    outcomes = {}
    with tempfile.TemporaryDirectory() as shared:
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", shared, PROJECT)
        install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "-t", "site", *Path(shared).glob("*.whl")]
        use = [Path(__file__).with_name("installed.py"), PROJECT / "README.md", shared]
        for arguments in (install, [*use, "first"], [*use, "again"]):
            for system, python in systems.items():
                (work := Path(shared, system)).mkdir(exist_ok=True)
                settings = {"PYTHONPATH": work / "site", "BIBUN_CACHE_DIR": work / "キャッシュ 1"}
                if outcomes.get(name := f"wheel, {system}", [True])[0]:
                    outcomes[name] = follow([python, *arguments], work, **settings)
    return outcomes


def main() -> None:
    own, separator = sys.argv[1:], "--"
    own, for_pytest = (own[: own.index(separator)], own[own.index(separator) + 1 :]) if separator in own else (own, [])
    known = [*_SUITES, "wheel"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=known, help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--folder", type=Path, default=PROJECT / "build/platforms", help="where the Pythons are kept")
    options = parser.parse_args(own)
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no {', '.join(sorted(unknown))}; choose from {', '.join(known)}.")
    outcomes, folder = {}, options.folder.resolve()
    for name in options.names:
        outcomes |= use_wheel(folder) if name == "wheel" else {name: run_tests(_SUITES[name], for_pytest, folder)}
    for name, (passed, summary) in outcomes.items():
        print(f"{name:16}{'' if passed else 'FAILED: '}{summary}")
    sys.exit(not all(passed for passed, _ in outcomes.values()))


if __name__ == "__main__":
    main()

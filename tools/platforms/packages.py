"""Unpacks packages of Debian's, conda-forge's and PyPI's into a folder, and installs nothing in the system."""

import subprocess
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).parents[2]


def run(*command: object, **options) -> None:
    subprocess.run(list(map(str, command)), check=True, stdin=subprocess.DEVNULL, **options)


def from_debian(root: Path, architecture: str, names: list[str], *, with_dependencies: bool = False) -> None:
    state = root.with_name(f"apt-{architecture}")
    for part in ("lists/partial", "archives/partial"):
        (state / part).mkdir(parents=True, exist_ok=True)
    (state / "status").touch()  # apt then takes it that nothing is installed.
    settings = {
        "APT::Architecture": architecture,
        "APT::Architectures": architecture,
        "APT::Sandbox::User": "root",
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    fetch = ["install", "--download-only", "--no-install-recommends"] if with_dependencies else ["download"]
    run(*apt, *fetch, *names, cwd=state / "archives")
    for package in (state / "archives").glob("*.deb"):
        run("dpkg", "--extract", package, root)


def from_conda_forge(prefix: Path, platform: str, *specifications: str) -> None:
    places = ["--root-prefix", prefix.parent.parent / "conda", "--prefix", prefix, "--platform", platform]
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--quiet", "--yes", "--no-pyc", *places, *channel, *specifications)


def requirements() -> list[str]:
    """bibun's own, and those of its tests."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text("utf-8"))["project"]
    return project["dependencies"] + project["optional-dependencies"]["test"]


def from_pypi(site: Path, version: str, tags: list[str], names: list[str]) -> None:
    """Wheels for another system, which its own pip would be slow to install under emulation."""
    wanted = ["--python-version", version, *(f"--platform={tag}" for tag in tags), "--only-binary=:all:"]
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--target", site, *wanted, *names)

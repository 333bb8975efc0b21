"""`bibun info`."""

import platform
import textwrap
from importlib import metadata

import typer

import bibun
from bibun.cli.console import JsonOption, fail, print_json


def info(as_json: JsonOption = False) -> None:
    """Print the version, the processor's features, the threads and the devices."""
    from bibun.backends.cpu.cores import thread_count
    from bibun.backends.selection import obstacle_to_native_code
    from bibun.codegen import machine

    if obstacle := obstacle_to_native_code():
        fail(f"bibun {bibun.__version__} runs through NumPy here, and cannot generate native code: {obstacle}.")
    host = machine.host()
    try:
        threads = thread_count()
    except ValueError as error:
        fail(str(error))
    # LLVM lists every feature that it knows, with a minus sign on those that the processor lacks.
    features = sorted(each.lstrip("+") for each in host.features.split(",") if each and not each.startswith("-"))
    facts = {
        "version": bibun.__version__,
        "python": platform.python_version(),
        "numpy": metadata.version("numpy"),
        "llvmlite": metadata.version("llvmlite"),
        "processor": host.name,
        "instruction_set": host.instruction_set,
        "vector_bytes": host.vector_bytes,
        "features": features,
        "threads": threads,
        "devices": _devices(),
    }
    if as_json:
        print_json(facts)
        return
    for name, fact in facts.items():
        text, heading = " ".join(fact) if isinstance(fact, list) else str(fact), name.replace("_", " ").ljust(17)
        lines = textwrap.wrap(text or "none", 80 - len(heading), break_on_hyphens=False)
        typer.echo(heading + ("\n" + " " * len(heading)).join(lines))


def _devices() -> list[str]:
    from bibun.backends.cuda import driver

    try:
        driver.current()
    except (ImportError, RuntimeError):
        return ["cpu"]
    return ["cpu", "cuda"]

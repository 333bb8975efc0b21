"""A pytest plugin. On Arm Linux, bibun then generates, links and runs the Mach-O code of an Apple-silicon Mac."""

from unittest import mock

from llvmlite import binding

from bibun.system import c_address

_CALLED_BY_LLVM = "memcpy", "memmove", "memset", "bzero", "fmod", "fmodf"


def pytest_configure() -> None:
    add_symbol = binding.add_symbol
    mock.patch.multiple(
        binding,
        get_process_triple=lambda: "arm64-apple-darwin24.0.0",
        get_host_cpu_name=lambda: "apple-m1",
        get_host_cpu_features=binding.FeatureMap,
        # Mach-O names begin with an underscore, which LLVM strips only when it is itself built for a Mac.
        add_symbol=lambda name, address: add_symbol(f"_{name}", address),
    ).start()
    for name in _CALLED_BY_LLVM:
        binding.add_symbol(name, c_address(name))

"""Turns IR text into machine code in this process, which is freed when the last reference to it goes."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from bibun.codegen import cache
from bibun.codegen.ir import Module
from bibun.codegen.machine import Machine, host, llvm
from bibun.system import c_address, on_fork

THREAD_NAME = "bibun-llvm"
lock = threading.RLock()
_STACK = 1 << 23
"""The bytes that a main thread has. LLVM would overflow the small stacks that some programs and systems give others."""
_OPTIONS = {"reloc": "static", "codemodel": "jitdefault"}
"""The large code model, as code and constants may be any distance apart. On Windows, also ELF: MCJIT aborts on COFF."""


class Routine:
    """A function's address, with the engine whose memory it is in."""

    def __init__(self, engine: Any, name: str) -> None:
        self.engine, self.address = engine, engine.get_function_address(name)


class Translation:
    """A module on its way to machine code. LLVM works in another thread, while this one goes on in Python."""

    def __init__(self, module: Module) -> None:
        self.level, self._text, self._is_optimised = module.level, module.text(), module.is_optimised
        self._key = f"{_generator()} {module.machine} {module.level} {module.is_optimised}\n{self._text}"
        self._stored = cache.read(self._key)
        self._made: bytes | None = None
        self._thread: threading.Thread | None = None
        with lock:
            self._target = _target_machine(module.machine, module.level)
            # LLVM would leave a symbol that it cannot find to crash when it is called. Here it raises.
            for name in module.declarations.keys() - module.definitions.keys():
                if not name.startswith("llvm."):
                    llvm().add_symbol(name, module.addresses.get(name) or c_address(name))
            if self._stored is None:
                # Parse here: after each call of LLVM's, the other thread would have to wait for the GIL.
                self._thread = _started(functools.partial(self._generate, *self._parse()))

    def engine(self) -> Any:
        """An engine that holds the module's code."""
        if self._thread is not None:
            self._thread.join()
        with lock:
            # A forked child has lost the other thread.
            code = self._stored or cache.write(self._key, self._made or self._generate(*self._parse()))
            owned = _target(host().triple).create_target_machine(opt=0)
            # The engine's empty module is in the global context. The cycle collector might free any other context
            # before the engine, and both would then delete the module.
            engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), owned)
            engine.add_object_file(llvm().ObjectFileRef.from_data(code))
            engine.finalize_object()
            return engine

    def _parse(self) -> tuple[Any, ExitStack]:
        cleanup = ExitStack()
        return cleanup.enter_context(_parsed(self._text)), cleanup

    def _generate(self, parsed: Any, cleanup: ExitStack) -> bytes:
        with cleanup:
            if self._is_optimised:
                optimise(parsed, self._target)
            self._made = code = self._target.emit_object(parsed)
        return code


def optimise(parsed: Any, target: Any) -> None:
    parsed.data_layout = str(target.target_data)
    options = llvm().create_pipeline_tuning_options(speed_level=2)
    options.slp_vectorization = False  # LLVM 22's aborts on some straight-line code.
    with options, llvm().create_pass_builder(target, options) as builder, builder.getModulePassManager() as passes:
        passes.run(parsed, builder)


def _generator() -> str:
    """All that decides the machine code, apart from the module."""
    return f"{llvm().llvm_version_info} {sys.modules['llvmlite'].__version__} {_OPTIONS}"


def _started(work: Callable[[], Any]) -> threading.Thread | None:
    # Never a daemon, even if its maker is: the process must not unload LLVM while this thread is inside it.
    thread = threading.Thread(target=work, name=THREAD_NAME, daemon=False)
    usual = threading.stack_size(_STACK)
    try:
        thread.start()
    except RuntimeError:  # The process may be ending, or at its limit.
        return None
    finally:
        threading.stack_size(usual)
    return thread


def load(module: Module) -> Any:
    """An engine that holds the module's code."""
    return Translation(module).engine()


def assembly(module: Module) -> str:
    with lock, _parsed(module.text()) as parsed:
        target = _target_machine(module.machine, module.level)
        if module.is_optimised:
            optimise(parsed, target)
        return target.emit_assembly(parsed)


@contextmanager
def _parsed(text: str) -> Iterator[Any]:
    # In a context of its own, as the global one keeps every constant and type for ever.
    with llvm().create_context() as context, llvm().parse_assembly(text, context) as parsed:
        # The context deletes its modules. If the module did too, the cycle collector could have both do it.
        parsed._owned = True
        parsed.verify()
        yield parsed


@functools.cache
def _target(triple: str) -> Any:
    if triple == host().triple:
        llvm().initialize_native_target()
        llvm().initialize_native_asmprinter()
    else:
        llvm().initialize_all_targets()
        llvm().initialize_all_asmprinters()
    return llvm().Target.from_triple(triple)


@functools.cache
def _target_machine(machine: Machine, level: int) -> Any:
    return _target(machine.triple).create_target_machine(machine.name, machine.features, level, **_OPTIONS)


def _pause_for_fork() -> None:
    """A child has only the thread that forked, so no other may be inside LLVM."""
    with ExitStack() as value:
        value.enter_context(lock)
        if "llvmlite.binding" in sys.modules:  # Freeing code takes llvmlite's own lock alone.
            value.enter_context(llvm().ffi.lib._lock)
        _held_for_fork.append(value.pop_all())


def _resume_after_fork() -> None:
    _held_for_fork.pop().close()


_held_for_fork: list[ExitStack] = []
on_fork(before=_pause_for_fork, after_in_parent=_resume_after_fork, after_in_child=_resume_after_fork)

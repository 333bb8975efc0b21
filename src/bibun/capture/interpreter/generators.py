"""Generators whose frames are interpreted."""

import types
from typing import Any

from bibun.capture.heap.values import Surrogate
from bibun.capture.interpreter.frames import Frame
from bibun.tape.tracing import CompileError, refuse


class Generator(Surrogate):
    """A generator whose frame is interpreted."""

    STANDS_FOR = types.GeneratorType

    def __init__(self, frame: Frame) -> None:
        self._frame, self._heap = frame, frame.machine.heap
        self._abandoned = frame.machine.abandoned

    def __del__(self) -> None:
        """Python closes a generator as it frees it. Here that waits for the instruction's end, as it may make a cut."""
        if self.needs_closing:
            self._abandoned.append(self._finalize)

    @property
    def needs_closing(self) -> bool:
        frame = self._frame
        return not frame.is_finished and (frame.is_delegating or any(x.kind != "internal" for x in frame.handlers()))

    def _finalize(self) -> None:
        if self._frame.machine.heap is self._heap:
            try:
                self.close()
            except CompileError:
                raise
            except Exception:  # Python cannot raise from a finalizer either.
                return

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        return self._resume(value, None)

    def throw(self, error: Any, *legacy: Any) -> Any:
        error = (legacy[0] if legacy and legacy[0] is not None else error()) if isinstance(error, type) else error
        if self._frame.is_delegating:
            self._frame.thrown, error = error, None
        return self._resume(None, error)

    def close(self) -> None:
        try:
            self.throw(GeneratorExit())
        except (GeneratorExit, StopIteration):
            return
        raise RuntimeError("generator ignored GeneratorExit")

    def _resume(self, value: Any, error: BaseException | None) -> Any:
        frame = self._frame
        if frame.is_finished:
            raise error or StopIteration
        if frame.machine.heap is not self._heap:
            refuse(
                "a traced loop or branch advances a generator from outside it, which would happen only once.",
                "Put its values in an array, and pass that in.",
            )
        frame.stack.append(value)
        try:
            result = frame.run(error)
        except StopIteration as stop:
            raise RuntimeError("generator raised StopIteration") from stop
        if frame.is_finished:
            raise StopIteration(*[result] * (result is not None))
        return result

"""The lines and constants of a generated Python function."""

from collections.abc import Callable
from typing import Any

GENERATED = "<bibun.compile>"


class CodeText:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        """An expression for this very object."""
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._constants:
            self._constants[id(value)] = name = f"k{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def function(self, parameter: str) -> Callable[[Any], Any]:
        text = "\n  ".join([f"def function({parameter}):", *self.lines])
        exec(compile(text, GENERATED, "exec"), self.namespace)
        return self.namespace.pop("function")  # Left there it would be in a cycle, and outlive its owner.

"""The names and constants of a generated Python function."""

from typing import Any


class Source:
    """Gives each object a name. A name that the code does not assign is a global, found in `namespace`."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Any]] = {}
        self._constants: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        """An expression for this very object."""
        if value is None or type(value) is bool:
            return repr(value)
        if id(value) not in self._constants:
            self._constants[id(value)] = name = f"k{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def name(self, value: Any) -> str:
        """The name of whatever plays the part of `value` in a later call."""
        if id(value) not in self._names:
            self._names[id(value)] = (f"v{len(self._names)}", value)  # Holding it keeps its id from being reused.
        return self._names[id(value)][0]

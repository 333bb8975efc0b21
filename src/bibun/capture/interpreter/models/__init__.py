"""Builtins and other functions in C that call their arguments' methods, written again in the interpreter's terms."""

from bibun.capture.interpreter.models import iterators, numbers, objects, scopes  # noqa: F401  Each adds its models.
from bibun.capture.interpreter.models.registry import models

__all__ = ["models"]

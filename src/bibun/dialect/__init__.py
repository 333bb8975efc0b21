"""What users' code may call with bibun's arrays, beyond what NumPy dispatches by itself.

table     the replacement of each such callee, by its identity
arrays    NumPy's rows
scalars   the rows of `math` and the builtins
"""

from bibun.dialect import arrays, scalars  # noqa: F401
from bibun.dialect.table import gives_number, register, replacement

__all__ = ["gives_number", "register", "replacement"]

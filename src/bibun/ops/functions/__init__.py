"""NumPy's functions, written over the primitives. Importing this package registers them."""

from bibun.ops import special  # noqa: F401
from bibun.ops.functions import (  # noqa: F401
    einsum,
    fft,
    indexing,
    joining,
    linalg,
    makers,
    ordering,
    products,
    queries,
    reductions,
    repeating,
    selection,
    shapes,
    signals,
    statistics,
    taking,
    ufuncs,
)

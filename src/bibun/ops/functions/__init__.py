"""NumPy's functions, written over the primitives. Importing this package registers them."""

from bibun.ops import special  # noqa: F401
from bibun.ops.functions import (  # noqa: F401
    einsum,
    emath,
    fft,
    indexing,
    joining,
    linalg,
    makers,
    ordering,
    polynomials,
    products,
    queries,
    reductions,
    repeating,
    selection,
    sets,
    shapes,
    signals,
    statistics,
    taking,
    ufuncs,
)

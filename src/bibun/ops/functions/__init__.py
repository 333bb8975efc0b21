"""NumPy's functions, written over the primitives. Importing this package registers them."""

from bibun.ops.functions import indexing, products, reductions, selection, shapes

__all__ = ["indexing", "products", "reductions", "selection", "shapes"]

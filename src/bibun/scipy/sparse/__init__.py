"""`scipy.sparse` for bibun's arrays."""

import scipy.sparse

from bibun.scipy.rows import the_rest_of
from bibun.scipy.sparse import foreign, linalg
from bibun.scipy.sparse.building import BUILDERS
from bibun.scipy.sparse.matrices import SparseArray

globals().update(BUILDERS)
foreign.convert_for_the_rest()

__all__ = ["SparseArray", "linalg", *BUILDERS]
__getattr__ = the_rest_of(scipy.sparse)

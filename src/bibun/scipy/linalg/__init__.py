"""`scipy.linalg` for bibun's arrays."""

import scipy.linalg

from bibun.scipy.linalg.banded import solve_banded, solveh_banded
from bibun.scipy.linalg.eigenvectors import eigh, eigvalsh
from bibun.scipy.linalg.factored import cho_factor, cho_solve, cholesky, lu_factor, lu_solve, solve, solve_triangular
from bibun.scipy.linalg.functions import expm, solve_continuous_lyapunov, solve_sylvester, sqrtm
from bibun.scipy.linalg.shared import det, eig, eigvals, inv, lstsq, norm, pinv, qr, svd, svdvals
from bibun.scipy.linalg.structured import block_diag, circulant, hankel, toeplitz
from bibun.scipy.rows import the_rest_of

__all__ = [
    "block_diag",
    "cho_factor",
    "cho_solve",
    "cholesky",
    "circulant",
    "det",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "expm",
    "hankel",
    "inv",
    "lstsq",
    "lu_factor",
    "lu_solve",
    "norm",
    "pinv",
    "qr",
    "solve",
    "solve_banded",
    "solve_continuous_lyapunov",
    "solve_sylvester",
    "solve_triangular",
    "solveh_banded",
    "sqrtm",
    "svd",
    "svdvals",
    "toeplitz",
]
__getattr__ = the_rest_of(scipy.linalg)

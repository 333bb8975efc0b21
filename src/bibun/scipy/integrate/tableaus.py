"""The coefficients of the two methods, in one form.

Stage i evaluates the slope f at time t + c[i] h and state y + a[i] @ k. The explicit method takes k[i] = h f. The
Rosenbrock method solves (1 / (γ h) - J) k[i] = f + coupling[i] @ k / h + drift[i] h ∂f/∂t.
"""

from typing import NamedTuple

import numpy as np
from scipy.integrate import RK45


class Tableau(NamedTuple):
    a: np.ndarray
    c: np.ndarray
    b: np.ndarray
    """The step is b @ k."""
    error: np.ndarray
    dense: np.ndarray
    """Within the step, y + [θ, θ², θ³, θ⁴] @ dense @ k."""

    def padded(self, stages: int) -> "Tableau":
        more = (0, stages - len(self.c))
        a, c, b, error = (np.pad(x, more) for x in self[:4])
        return Tableau(a, c, b, error, np.pad(self.dense, ((0, 0), more)))


def _rows(size: int, *rows: list[float]) -> np.ndarray:
    return np.array([np.pad(np.array(each, float), (0, size - len(each))) for each in rows])


# Dormand and Prince's pair of orders 5 and 4. The last stage is at the end of the step.
EXPLICIT = Tableau(
    _rows(7, *RK45.A, RK45.B), np.append(RK45.C, 1), np.append(RK45.B, 0), np.array(RK45.E), np.array(RK45.P.T)
)

# Rodas5P, of orders 5 and 4 (Steinebach, BIT Numerical Mathematics 63, 2023).
GAMMA = 0.21193756319429014
_SIXTH = [-7.502846399306121, 2.561846144803919, -11.627539656261098, -0.18268767659942256, 0.030198172008377946]
(_STEP,) = _rows(9, [*_SIXTH, 1, 1, 1])
# Its interpolant is y + θ step + θ (1 - θ) (first + θ second + θ² third).
_BUMPS = _rows(
    9,
    [
        *(25.948786856663858, -2.5579724845846235, 10.433815404888879, -2.3679251022685204),
        *(0.524948541321073, 1.1241088310450404, 0.4272876194431874, -0.17202221070155493),
    ],
    [
        *(-9.91568850695171, -0.9689944594115154, 3.0438037242978453, -24.495224566215796),
        *(20.176138334709044, 15.98066361424651, -6.789040303419874, -6.710236069923372),
    ],
    [
        *(11.419903575922262, 2.8879645146136994, 72.92137995996029, 80.12511834622643),
        *(-52.072871366152654, -59.78993625266729, -0.15582684282751913, 4.883087185713722),
    ],
)
_DENSE = np.diff([-_STEP, *_BUMPS, np.zeros(9)], axis=0)
# A very stiff component ends a long step accurately whatever it does on the way. So a ninth stage measures by how much
# the interpolant fails the equation in the middle of the step.
_MIDDLE, _MIDDLE_SLOPE = 0.5 ** np.arange(1, 5) @ _DENSE, np.arange(1, 5) * 0.5 ** np.arange(4) @ _DENSE
ROSENBROCK = Tableau(
    _rows(
        9,
        [],
        [3.0],
        [2.849394379747939, 0.45842242204463923],
        [-6.954028509809101, 2.489845061869568, -10.358996098473584],
        [2.8029986275628964, 0.5072464736228206, -0.3988312541770524, -0.04721187230404641],
        _SIXTH,
        [*_SIXTH, 1],
        [*_SIXTH, 1, 1],
        list(_MIDDLE),
    ),
    np.array([0, 0.6358126895828704, 0.4095798393397535, 0.9769306725060716, 0.4288403609558664, 1, 1, 1, 0.5]),
    _STEP,
    np.eye(9)[7],
    _DENSE,
)
COUPLING = _rows(
    9,
    [],
    [-14.155112264123755],
    [-17.97296035885952, -2.859693295451294],
    [147.12150275711716, -1.41221402718213, 71.68940251302358],
    [165.43517024871676, -0.4592823456491126, 42.90938336958603, -5.961986721573306],
    [24.854864614690072, -3.0009227002832186, 47.4931110020768, 5.5814197821558125, -0.6610691825249471],
    [
        *(30.91273214028599, -3.1208243349937974, 77.79954646070892),
        *(34.28646028294783, -19.097331116725623, -28.087943162872662),
    ],
    [
        *(37.80277123390563, -3.2571969029072276, 112.26918849496327, 66.9347231244047),
        *(-40.06618937091002, -54.66780262877968, -9.48861652309627),
    ],
    list(-_MIDDLE_SLOPE),
)
(DRIFT,) = _rows(9, [GAMMA, -0.42387512638858027, -0.3384627126235924, 1.8046452872882734, 2.325825639765069])

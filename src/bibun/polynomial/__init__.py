"""`np.polynomial` for bibun's arrays. Inside a transform, `compile` or `fit`, NumPy's own calls come here.

The functions of all six modules stand here side by side, for bare Variables. Trailing zeros stay where NumPy would drop
them, since they may have derivatives.
"""

from bibun.polynomial.classes import CLASSES
from bibun.polynomial.functions import FUNCTIONS

globals().update(FUNCTIONS | CLASSES)

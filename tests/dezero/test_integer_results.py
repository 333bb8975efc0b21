import numpy as np

import bibun as bb
from bibun import dezero


def test_backward_passes_through_a_compiled_integer_result():
    x = dezero.Variable(np.array([1, 2]))
    bb.compile(lambda x: (x * x).sum())(x).backward()
    np.testing.assert_array_equal(x.grad.data, [2, 4])

import numpy as np
import pytest

import bibun as bb
from bibun import profiling
from bibun.backends.cpu import executable


def layer(x, w):
    return np.sort(np.tanh(x @ w).sum(0))


@pytest.mark.parametrize("threads", [1, 2, 4])
def test_each_kernel_is_one_row_with_its_line_work_and_code_however_it_is_sharded(threads, monkeypatch):
    monkeypatch.setattr(executable, "thread_count", lambda: threads)
    monkeypatch.setattr(profiling, "_SECONDS", 0)
    profile = bb.profile(bb.compile(layer), np.ones((16384, 20)), np.ones((20, 70)))
    (product,) = [row for row in profile.rows if row.operations]
    assert (product.operations, product.runs) == (2 * 16384 * 20 * 70, 1)
    assert product.site == (__file__, layer.__code__.co_firstlineno + 1)
    assert (product.kernel.shards > threads) == (threads > 1)
    assert "define" in product.ir and "kernel0" in product.assembly
    assert all(text in repr(profile) for text in ("GFLOP/s", "test_profile.py:", "in Python"))
    assert ("starting threads" in repr(profile)) == (threads > 1)


def test_a_function_that_is_not_compiled_is_refused():
    with pytest.raises(TypeError, match=r"bb\.compile\(function\)"):
        bb.profile(layer, np.ones((2, 2)), np.ones((2, 2)))

"""Compiled functions in other processes, and what a new process has to load."""

import subprocess
import sys

SCRIPT = """
import multiprocessing, pickle
import joblib, numpy as np
import bibun as bb

@bb.compile
def total(x, *, start=1):
    return start + (x * scale).sum()

scale = 2
if __name__ == "__main__":
    assert pickle.loads(pickle.dumps(total)) is total
    assert joblib.Parallel(2)(joblib.delayed(total)(np.ones(n)) for n in (1, 2)) == [3, 5]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.map(total, [np.ones(3)]) == [7]
"""


def test_by_value_and_by_name(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=False)
    assert finished.returncode == 0, finished.stderr


def test_importing_layers_does_not_load_the_interpreter():
    script = "import sys; from bibun import nn, optim; print('bibun.capture.interpreter' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"

"""A slice of the endurance hunt, and the faults that it has found."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bibun as bb
from bibun import dezero
from bibun.backends.cpu import lapack, workspace
from bibun.capture.interpreter.frames import Frame
from bibun.dezero.utils import get_dot_graph

SLICES = {"compiled_steps": 4000, "eager_steps": 5000, "chain": 5000, "refusals": 2000, "interrupted_traces": 4000}
SLICES |= dict.fromkeys(["cycles", "racing_threads", "forks", "full_disk", "killed_saves"], 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc and limits")
@pytest.mark.parametrize("name", SLICES)
def test_a_slice_of_the_hunt(name):
    from hunts.endurance import running

    passed, output = running.run(name, SLICES[name], seconds=120)
    assert passed, output


def test_another_threads_work_never_becomes_part_of_a_trace():
    weight = bb.Parameter(np.ones(2))
    with ThreadPoolExecutor(1) as pool:

        def note(frame, event, argument):
            if event == "call" and frame.f_code is Frame.binary.__code__:  # The trace has just read the weight.
                pool.submit(lambda: (weight * 3).sum().backward()).result()

        double = bb.compile(lambda: weight * 2)
        sys.setprofile(note)
        try:
            result = double()
        finally:
            sys.setprofile(None)
    assert result.tolist() == double().tolist() == [2, 2] and weight.grad.tolist() == [3, 3]


def test_a_lapack_with_long_integers_is_reached_through_python(monkeypatch):
    assert lapack.takes_c_ints()
    monkeypatch.setattr(lapack, "_exported", lambda name: (b"void (int64_t *, int64_t *, double *)", 0))
    assert bb.compile(np.linalg.solve)(np.diag([2.0, 4.0]), np.ones(2)).tolist() == [0.5, 0.25]


def test_a_shared_workspace_is_not_rounded_up_past_the_memory(monkeypatch):
    def at_most_three_gigabytes(size):
        if size > 3e9:
            raise MemoryError
        return np.broadcast_to(np.uint8(0), size)

    monkeypatch.setattr(workspace, "aligned_zeros", at_most_three_gigabytes)
    assert workspace.shared_workspace(2**31 + 1).memory.size == 2**31 + 1


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "graph.dot").write_text("kept")
    monkeypatch.setattr("os.access", lambda path, mode: False)  # Permissions do not bind root.
    with pytest.raises(PermissionError, match="read-only"):
        bb.draw(-bb.Variable(1.0), path)
    assert path.read_text() == "kept"


def test_a_name_with_an_entity_stays_text_in_the_books_graph():
    assert 'label="&amp;lt;b"' in get_dot_graph(-dezero.Variable(np.ones(()), name="&lt;b"), verbose=False)

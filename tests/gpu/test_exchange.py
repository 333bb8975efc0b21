"""Arrays that come from the host or another library, or go there. Most of these need the real libraries."""

import gc

import numpy as np
import pytest
from gpu.conftest import ON_GPU

import bibun as bb
from bibun.backends.cuda.arrays import upload

real = pytest.mark.skipif(not ON_GPU, reason="the emulator has neither streams nor DLPack")


@pytest.fixture(params=["cupy", "torch"])
def library(request):
    return pytest.importorskip(request.param)


def address(array):
    return array.__cuda_array_interface__["data"][0]


def slow_copy(x):
    """It queues some milliseconds of work."""
    return bb.scan(lambda y, _: (y[::-1], None), x, np.zeros(800))[0]


@bb.compile
def double(x):
    x *= 2


def test_an_array_on_the_cpu_is_shared():
    x = np.arange(6.0)
    assert np.shares_memory(bb.from_dlpack(x), x)
    with pytest.raises(TypeError, match="list does not support DLPack"):
        bb.from_dlpack([1.0])
    assert bb.from_dlpack(np.full(2, 1j)).tolist() == [1j, 1j]


@real
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "bool"])
@pytest.mark.parametrize("shape", [(), (3, 5), (0, 2)])
def test_arrays_pass_both_ways_in_the_same_memory(library, dtype, shape):
    x = np.random.default_rng(0).integers(3, size=shape).astype(dtype)
    ours = upload(x)
    theirs = library.from_dlpack(ours)
    back = bb.from_dlpack(theirs)
    assert not x.size or address(theirs) == ours.memory.ptr == back.memory.ptr == address(library.from_dlpack(back))
    assert theirs.tolist() == x.tolist()
    del ours, theirs
    gc.collect()
    upload(np.full(shape, 7).astype(dtype))
    np.testing.assert_array_equal(np.asarray(back + back), x + x, strict=True)


@real
def test_a_strided_or_offset_array_keeps_its_values(library):
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    theirs = library.from_dlpack(upload(x))
    for view in (lambda x: x.T, lambda x: x[1:], lambda x: x[::2, 1:]):
        np.testing.assert_array_equal(np.asarray(bb.from_dlpack(view(theirs)) + 1), view(x) + 1)


@real
def test_bibun_never_writes_into_shared_memory(library):
    ours = upload(np.ones(4))
    theirs = library.from_dlpack(ours)
    double(ours)
    double(back := bb.from_dlpack(theirs))
    assert theirs.tolist() == [1] * 4 and ours.tolist() == back.tolist() == [2] * 4


@real
def test_work_on_another_stream_is_waited_for():
    torch, slow = pytest.importorskip("torch"), bb.compile(slow_copy)
    for value in range(1, 5):
        with torch.cuda.stream(torch.cuda.Stream()):
            theirs = torch.from_dlpack(slow(upload(np.full(2**20, float(value))))).clone()
            for _ in range(300):
                theirs += 1
            ours = bb.from_dlpack(theirs)
        assert (np.asarray(ours) == value + 300).all()


@real
@pytest.mark.parametrize("size", [8, 2**10, 2**15, 2**22])
def test_the_host_may_reuse_an_array_while_its_upload_is_queued(size):
    slow, busy, x = bb.compile(slow_copy), upload(np.ones(2**20)), np.empty(size)
    for value in range(5):
        slow(busy)
        x[:] = value
        sent = upload(x)
        x[:] = -1
        assert (np.asarray(sent) == value).all()


def test_a_large_array_comes_back_whole():
    x = np.arange(2**20 + 3, dtype=float).reshape(-1, 7)
    np.testing.assert_array_equal(np.asarray(upload(x)), x)

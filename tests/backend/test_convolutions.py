"""The forms that large convolutions are rewritten to: gathers in place of sums into windows, and Winograd's."""

import math

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu.convolutions import with_fast_convolutions
from bibun.codegen.machine import describe
from bibun.nn import functional
from bibun.ops.contraction import contract
from bibun.ops.primitive import ArrayType, type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare, small_as_large

AVX2 = describe("x86_64", "haswell", "+avx2,+fma")


def with_gradients(layer):
    def both(x, w):
        y, gradients = bb.value_and_grad(lambda x, w: np.sin(layer(x, w)).sum(), (0, 1))(x, w)
        return [layer(x, w), y, *gradients]

    return both


def drawn(seed):
    rng = np.random.default_rng(seed)
    axes, groups, is_transposed = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2])), rng.random() < 0.3

    def each(*choices):
        return tuple(rng.choice(choices, axes).tolist())

    kernel, options = each(3, 3, 3, 1, 2, 5), {"stride": each(1, 1, 1, 1, 2), "dilation": each(1, 1, 1, 2)}
    options |= {"padding": each(0, 1, 1, 2, 3), "groups": groups}
    convolve = getattr(functional, f"conv{'_transpose' * is_transposed}{min(axes, 3 - is_transposed)}d")
    if axes == 3 and is_transposed:
        return drawn(seed + 1000)
    batch = [(), (1,), (3,), (4,)][rng.integers(4)]
    shapes = [(*batch, 2 * groups, *each(9, 10, 11)), (2 * groups, 2, *kernel)]

    def plain(x, w):
        return convolve(x, w, **options)

    def residual(x, w):
        return np.tanh(plain(x, w)) + x.mean()

    def mapped(x, w):
        return bb.vmap(plain, (None, 0))(x, np.stack([w, -2 * w]))

    def looped(x, w):
        return bb.scan(lambda total, scale: (total + plain(x * scale, w), None), plain(x, w), w.ravel()[:2])[0]

    layer = [plain, residual, mapped, looped][rng.integers(4)]
    return with_gradients(layer), [rng.normal(size=shape).astype(np.float32) / 2 for shape in shapes]


@pytest.mark.parametrize("seed", range(16))
def test_rewritten_convolutions_compute_the_same(seed):
    function, arrays = drawn(seed)
    with small_as_large():
        compare(record(function, list(map(type_of, arrays)))[0], arrays, tolerance=2e-5, threads=1 + seed % 3)


def multiplications(tape):
    total = 0
    for node in tape.nodes:
        if node.primitive is contract:
            lengths = [n for operand in node.operands for n in tape.nodes[operand].type.shape]
            total += math.prod(dict(zip("".join(node.params["labels"][:2]), lengths, strict=True)).values())
    return total


@pytest.mark.parametrize(("channels", "dtype", "share"), [(64, "f", 2 / 3), (4, "f", 1), (64, "d", 1)])
def test_wide_float32_layers_take_fewer_multiplications(channels, dtype, share):
    types = [ArrayType(shape, np.dtype(dtype)) for shape in [(32, channels, 16, 16), (channels, channels, 3, 3)]]
    tape = record(with_gradients(lambda x, w: functional.conv2d(x, w, padding=1)), types)[0]
    direct = 3 * 32 * 16 * 16 * 9 * channels**2
    rewritten = multiplications(with_fast_convolutions(tape, AVX2))
    assert rewritten == direct if share == 1 else rewritten <= share * direct


def test_a_nan_reaches_only_the_results_whose_windows_hold_it():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4, 2, 11, 10)).astype(np.float32), rng.normal(size=(2, 2, 3, 3)).astype(np.float32)
    x[range(4), 0, range(3, 7), range(3, 7)] = np.nan
    with small_as_large():
        compare(record(lambda x, w: [functional.conv2d(x, w)], [type_of(x), type_of(w)])[0], [x, w], tolerance=2e-6)


def test_a_flat_background_stays_exactly_flat():
    """Pooling breaks ties by position, so rounding must not break them first."""
    rng = np.random.default_rng(0)
    x, w = np.tile(rng.random((2, 5, 1, 1), np.float32), (10, 10)), rng.normal(size=(3, 5, 3, 3)).astype(np.float32)
    with small_as_large():
        y = np.asarray(bb.compile(functional.conv2d)(x, w))
    assert (y == y[..., :1, :1]).all()

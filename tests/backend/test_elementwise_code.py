import itertools

import numpy as np
import pytest

from bibun.backends.cpu.executable import CpuExecutable
from bibun.codegen.elementwise import LOWERING_RULES
from bibun.codegen.machine import describe, host
from bibun.codegen.support import NATIVE_ELEMENTWISE
from bibun.ops.primitive import type_of
from bibun.ops.shaping import cast
from bibun.tape.tracing import record

PRIMITIVES = {primitive.name: primitive for primitive in NATIVE_ELEMENTWISE}
SPECIAL = [0.0, -0.0, 1, -1, 0.5, -2.5, 2, 3, -7, 1e-8, -1e-30, 1e-40, 20, 88.5, -90, 709.5, -740, 1e10, 3e38]
SPECIAL += [np.inf, -np.inf, np.nan]
BASELINE = describe(host().triple, "x86-64", "+sse2") if host().is_x86 else host()


def natively(function, *arrays, **options):
    tape, _ = record(function, [type_of(x) for x in arrays])
    return CpuExecutable(tape, **options)(arrays)


def samples(dtype):
    if dtype.kind == "f":
        return np.array(SPECIAL, dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    return np.array([0, 1, -1, 2, 3, -5, 7, 8, 31, 32, 64, 100, np.iinfo(dtype).min, np.iinfo(dtype).max // 2]).astype(
        dtype
    )


def test_each_lowering_rule_belongs_to_a_primitive():
    assert {primitive.name for primitive in NATIVE_ELEMENTWISE} == LOWERING_RULES.keys()


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["f4", "f8", "i8", "i1", "u4", "?"])), ids=str)
def test_special_values_come_out_as_in_numpy(dtype):
    a, b = np.array(list(itertools.product(samples(dtype), repeat=2)), dtype).T.copy()
    chosen = [primitive for name, primitive in PRIMITIVES.items() if dtype.kind in LOWERING_RULES[name].kinds]

    def everything(a, b):
        return [primitive(*(a > b, a, b)[-len(primitive.slopes) :]) for primitive in chosen]

    with np.errstate(all="ignore"):
        expected = everything(a, b)
    for primitive, got, wanted in zip(chosen, natively(everything, a, b), expected, strict=True):
        if LOWERING_RULES[primitive.name].cycles < 8 or wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, err_msg=primitive.name, strict=True)
        else:
            info = np.finfo(dtype)
            np.testing.assert_allclose(got, wanted, 4 * info.eps, 4 * info.smallest_subnormal, err_msg=primitive.name)


@pytest.mark.parametrize("machine", [host(), BASELINE], ids=["host", "baseline"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf", "erfc"])
def test_functions_are_within_a_few_last_places(name, dtype, machine):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(-s, s, 4000) for s in (1, 9, 80, 3000)] + [10.0 ** rng.uniform(-37, 38, 4000)])
    x = x.astype(dtype)
    (got,) = natively(lambda x: [PRIMITIVES[name](x)], x, machine=machine)
    with np.errstate(all="ignore"):
        wanted = PRIMITIVES[name](x.astype(np.float64)).astype(dtype)
    info = np.finfo(dtype)
    # In float64 these two are the C library's, and SciPy's own lose digits in the tail.
    places = 1000 if name == "erfc" and dtype == np.float64 else 4
    np.testing.assert_allclose(got, wanted, places * info.eps, info.tiny)


def test_casts_agree_with_numpy():
    dtypes = list(map(np.dtype, ["f4", "f8", "i8", "i4", "i2", "i1", "u8", "u4", "u1", "?"]))
    arrays = [
        np.array([0, 1, 2.75, 100, 127, -1 if dtype.kind in "if" else 1, 0.5] * 3).astype(dtype) for dtype in dtypes
    ]

    def everything(*arrays):
        return [cast(x, dtype=dtype) for x in arrays for dtype in dtypes]

    with np.errstate(all="ignore"):
        # On Arm, NumPy's vector loops and its scalar ones cast -1.0 to different unsigned integers.
        singly = [np.array([each.astype(dtype) for each in x]) for x in arrays for dtype in dtypes]
        in_vectors = [each[::64] for each in everything(*(np.repeat(x, 64) for x in arrays))]
        for got, wanted, single in zip(natively(everything, *arrays), in_vectors, singly, strict=True):
            np.testing.assert_array_equal(got, np.where(got == single, single, wanted), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [np.maximum, np.minimum])
def test_the_extremum_of_two_zeros_has_numpys_sign(function, dtype):
    a = np.array([0.0, -0.0] * 32, dtype)
    (got,) = natively(lambda a, b: [function(a, b)], a, -a)
    np.testing.assert_array_equal(np.signbit(got), np.signbit(function(a, -a)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("exponent", [-2.5, -1.5, -0.5, 1.5, 2.5])
def test_half_integer_powers_are_within_a_few_last_places(exponent, dtype):
    info = np.finfo(dtype)
    x = np.concatenate(
        [samples(np.dtype(dtype)), np.geomspace(info.smallest_subnormal, info.max / 2, 3000, dtype=dtype)]
    )
    (got,) = natively(lambda x: [x**exponent], x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, x**exponent, 3 * info.eps, 2 * info.smallest_subnormal)

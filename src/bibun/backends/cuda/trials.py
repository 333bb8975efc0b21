"""Settles by measurement whether a large product goes to cuBLAS or stays a generated kernel."""

import functools
import math
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bibun.backends.cuda import driver
from bibun.backends.cuda.launcher import Launcher
from bibun.backends.cuda.products import large_sides
from bibun.lowering.indices import VIEWS
from bibun.ops.contraction import contract
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.tape.tape import Node, Tape
from bibun.tape.tracing import record

_ROUNDS = 3
_MOST_ROUNDINGS = 512
"""The two results may differ by this many times epsilon at most. TF32 would differ by thousands."""


class Operand(NamedTuple):
    """An array with the views that lead from it to a factor, so that the trial pays for copying windows too."""

    source: ArrayType
    views: tuple[tuple[Primitive, tuple[tuple[str, Any], ...]], ...]

    def factor(self, array: Value) -> Value:
        for primitive, params in self.views:
            array = primitive(array, **dict(params))
        return array


def library_wins(node: Node, tape: Tape) -> bool:
    if node.primitive is not contract:
        return False
    sides = large_sides(node, [tape.nodes[number].type.shape for number in node.operands])
    if sides is None:
        return False
    try:
        return _trial(tuple(_operand(tape, number) for number in node.operands), node.params["labels"], sides[-1])
    except MemoryError:  # The generated kernel needs less.
        return False


def _operand(tape: Tape, number: int) -> Operand:
    views = []
    while (node := tape.nodes[number]).primitive in VIEWS:
        views.append((node.primitive, tuple(node.params.items())))
        number = node.operands[0]
    return Operand(ArrayType(node.type.shape, node.type.dtype), tuple(reversed(views)))


@functools.lru_cache(maxsize=1024)
def _trial(operands: tuple[Operand, ...], labels: tuple[str, str, str], depth: int) -> bool:
    """Whether the library gives the generated kernel's result on random numbers, and sooner.

    It is called while a launcher is being made, so the launchers' lock is held.
    """
    types, random = [each.source for each in operands], np.random.default_rng(0)
    tape, _ = record(lambda *arrays: [contract(*map(Operand.factor, operands, arrays), labels=labels)], types)
    arrays = [random.standard_normal(kind.shape, kind.dtype) for kind in types]
    device, (result_type,) = driver.current(), tape.output_types
    sizes = [kind.size * kind.dtype.itemsize for kind in (*types, result_type)]
    arguments = [SimpleNamespace(memory=device.allocate(size)) for size in sizes]
    for argument, array in zip(arguments, arrays, strict=False):
        device.upload(argument.memory.ptr, array)

    def result_of(launch: Callable[[], None]) -> np.ndarray:
        result = np.full(result_type.shape, np.nan, result_type.dtype)
        device.upload(arguments[-1].memory.ptr, result)  # The earlier result must not pass for this one.
        launch()
        device.download(result, arguments[-1].memory.ptr)
        return result

    generated = functools.partial(Launcher(tape, {}, (), lambda *_: False).launch, arguments)
    wanted = result_of(generated)
    try:
        library = functools.partial(
            Launcher(tape, {}, (), lambda node, _: node.primitive is contract).launch, arguments
        )
        difference = np.linalg.norm(result_of(library) - wanted)
    except RuntimeError as error:
        warnings.warn(f"a large product runs without cuBLAS, which could not be used: {error}", stacklevel=1)
        return False
    eps, size = np.finfo(wanted.dtype).eps, np.linalg.norm(wanted)
    if difference <= eps * min(4 + math.sqrt(depth), _MOST_ROUNDINGS) * size:
        return _seconds(library) < _seconds(generated)
    # Either could be the one at fault, so the CPU judges.
    if not np.linalg.norm(tape.replay(arrays)[0] - wanted) <= math.sqrt(eps) * size:
        raise RuntimeError(
            f"the GPU's kernel for a product of {types[0]} and {types[1]} disagrees with both cuBLAS and the CPU. "
            'That is a fault in bibun or the GPU; please report it, and meanwhile use "cpu".'
        )
    return False


def _seconds(function: Callable[[], Any]) -> float:
    device, least = driver.current(), math.inf
    for _ in range(_ROUNDS):
        begun = time.perf_counter()
        function()
        device.wait()
        least = min(least, time.perf_counter() - begun)
    return least

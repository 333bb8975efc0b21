"""The interpreter's operations on a value whose type depends on the path that a native loop or branch took.

Arithmetic passes a number's tag on. Code that could tell the types apart in any other way needs the tag, by a cut.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff import paths
from bibun.autodiff.boundaries import is_numeric
from bibun.capture.assumptions import Ungraphed
from bibun.capture.forms import Unsettled
from bibun.capture.heap.unions import UNIONS, Union, as_kind, code_of, has_kind, kinds_of, mark, tag_of, tagged
from bibun.capture.heap.values import NUMBERS, is_users_variable
from bibun.capture.interpreter.calls import Interpreter
from bibun.capture.interpreter.operands import NO_KEYWORDS
from bibun.capture.interpreter.python_numbers import require_exact
from bibun.ops import path_conditions
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.primitive import ArrayType, Params, Primitive, Value, Wrapper, type_of
from bibun.ops.slopes import common_dtype
from bibun.tape.tracing import refuse, user_site
from bibun.trees import flatten, tree_map

_BLIND = (operator.getitem, operator.setitem, operator.index, bool)
"""Their results do not depend on the type of a number."""


class _Padding(Primitive):
    """Nothing reads it. A backward pass that finds it on the trace doubts a gradient that is all zeros."""

    name = "padding"

    def pads(self, params: Params) -> bool:
        return True


_PADDING = _Padding()


class Narrowing(Interpreter):
    recording: Any
    _is_blurred = False
    awaits_backward = False
    """Graphs have been blurred since the last `backward`, which after a cut could no longer have the loop unrolled."""
    has_joined = False
    """Paths have met on the tape."""
    questions = 0
    """How often the user's code has asked whether a Variable is one, or has a graph."""

    def narrowed(self, value: Any) -> Any:
        """The number in the one type that it has on this call."""
        if id(value) not in UNIONS:
            return value
        *others, last = sorted(kinds_of(value), key=code_of)
        if others and not self.heap.can_cut():
            raise Unsettled("the code needs the type of a number, which differs from path to path.", user_site())
        kind = next((each for each in others if self.truth(has_kind(value, [each]))), last)
        mark(value, Union(frozenset([kind]), np.int64(code_of(kind))))
        return as_kind(value, kind)

    def agreed(self, operands: Any) -> Any:
        """A tree of the operands of an operation, in which no number leaves their common dtype open."""
        numbers = [x for x in flatten(operands)[0] if is_numeric(x)] if UNIONS else []
        if UNIONS.keys().isdisjoint(map(id, numbers)):
            return operands
        choices = {frozenset(kind._replace(shape=()) for kind in kinds_of(x)) for x in numbers}
        found = {common_dtype(*each) for each in itertools.product(*choices)}
        return operands if found == {common_dtype(*map(type_of, numbers))} else tree_map(self.narrowed, operands)

    def natively(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS, callee: Any = None
    ) -> Any:
        if not UNIONS or function in _BLIND or dialect.gives_number(callee):
            return super().natively(function, args, kwargs, callee)
        rule = callee if type(callee) is np.ufunc else function
        is_arithmetic = (
            type(rule) is np.ufunc or getattr(rule, "__module__", "") == "_operator" or rule in (abs, divmod)
        )
        if not (is_arithmetic and not kwargs and all(is_numeric(x) and not np.shape(x) for x in args)):
            if is_arithmetic and not kwargs and all(map(is_numeric, args)) and _has_one_dtype(rule, args):
                return super().natively(function, args, kwargs, callee)
            args, kwargs = self.agreed((args, kwargs))
            return super().natively(function, args, kwargs, callee)
        outcomes = {} if UNIONS.keys().isdisjoint(map(id, args)) else dict(_outcomes(rule, args))
        result = super().natively(function, args, kwargs, callee)
        if not outcomes or any(result is x for x in args):
            return result
        if type(result) is tuple:
            return tuple(_chosen(x, args, outcomes) for x in result)
        return _chosen(result, args, outcomes)

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (function is type or function is isinstance) and args and not self.in_bibun:
            self._ask(args[0])
            if id(args[0]) in UNIONS and not is_users_variable(args[0]):
                answers = {self.call(function, (_example(kind), *args[1:])) for kind in kinds_of(args[0])}
                return answers.pop() if len(answers) == 1 else self.call(function, (self.narrowed(args[0]), *args[1:]))
        return super().intercept(function, args, kwargs)

    def get_attribute(self, value: Any, name: str) -> Any:
        if self.has_joined and not self.in_bibun:
            self.awaits_backward &= name != "backward"
            if name in ("requires_grad", "creator") or (name == "backward" and not self._is_blurred):
                self._ask(value)
            value = value if is_users_variable(value) else self.narrowed(value)
        return super().get_attribute(value, name)

    def extremum(self, function: Any, numbers: Sequence[Value]) -> Value:
        """`min` or `max` gives one of its arguments, in that one's type."""
        best, *others = numbers
        for x in others:
            is_better = self.binary(operator.lt if function is min else operator.gt, x, best)
            if not isinstance(is_better, Wrapper):
                best = x if is_better else best
                continue
            chosen, kinds = where(is_better, x, best), kinds_of(x) | kinds_of(best)
            for each in (x, best):
                require_exact(each, chosen.dtype)
            best = tagged(chosen, kinds, where(is_better, tag_of(x), tag_of(best)) if len(kinds) > 1 else tag_of(x))
        return best

    def _ask(self, value: Any) -> None:
        if is_users_variable(value):
            self.questions += 1
            self.require_graph(value)

    def blur_graphs(self) -> None:
        """From here on, a graph may reach Variables that it would not eagerly. Their gradients are then zeros."""
        if not self._is_blurred:
            self.recording.trace.add(_PADDING, [], {}, ArrayType((), np.dtype(float)))
        self._is_blurred = self.awaits_backward = True

    def require_graph(self, variable: Any) -> None:
        """A result of a loop or branch has a graph if any path gives it one. The path that is taken must."""
        if self._is_blurred and variable.creator is not None:
            refuse("a Variable's graph may pass through a list that a loop has made into an array.", "Stack the list.")
        if self.has_joined and variable.creator is not None and (found := paths.conditions(variable._node)):
            depends: Value = False
            for node, condition in found.items():
                depends = depends if node.parents else path_conditions.either(depends, condition)
            require(depends, f"{user_site()}: a value is a Variable on some paths, but not on this one.", Ungraphed)


def _example(kind: ArrayType) -> Any:
    one = kind.dtype.type(1)
    return one.item() if kind.weak else one


def _outcomes(function: Callable[..., Any], operands: Sequence[Value]) -> Iterator[tuple[tuple, ArrayType]]:
    """For each choice of the operands' types, the type of the result. Python and NumPy show it on examples."""
    for kinds in itertools.product(*(sorted(kinds_of(x), key=str) for x in operands)):
        examples = [x if type(x) in NUMBERS else _example(kind) for x, kind in zip(operands, kinds, strict=True)]
        try:
            with np.errstate(all="ignore"):
                result = function(*examples)
        except (TypeError, ValueError, ArithmeticError):
            continue
        if is_numeric(result := result[0] if type(result) is tuple else result):
            yield kinds, type_of(result)


def _has_one_dtype(function: Callable[..., Any], operands: Sequence[Value]) -> bool:
    """Of an array that is computed element by element."""
    if UNIONS.keys().isdisjoint(map(id, operands)):
        return True
    found = [kind.dtype for _, kind in _outcomes(function, operands)]
    return len(found) == math.prod(len(kinds_of(x)) for x in operands) and len(set(found)) == 1


def _chosen(result: Value, operands: Sequence[Value], outcomes: dict[tuple, ArrayType]) -> Value:
    *others, last = sorted(set(outcomes.values()), key=code_of)
    tag: Value = np.int64(code_of(last))
    for kinds, outcome in outcomes.items():
        if outcome != last:
            is_so: Value = True
            for x, kind in zip(operands, kinds, strict=True):
                is_so = path_conditions.both(is_so, has_kind(x, [kind]))
            tag = where(is_so, np.int64(code_of(outcome)), tag)
    return tagged(result, [*others, last], tag)

"""`Function`: an operation whose derivative a user writes."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import compress
from operator import itemgetter
from typing import Any, NamedTuple

from bibun import dialect
from bibun.autodiff import nesting
from bibun.autodiff.batched import Batched
from bibun.autodiff.boundaries import entering, leaving
from bibun.autodiff.variable import Variable
from bibun.custom.arguments import Form, take_operands
from bibun.custom.attributes import Attributes, hides_arrays, noting_reads, take_arrays
from bibun.custom.callbacks import Callback, Examples, attempt
from bibun.custom.closures import closes_over_values, converted, is_differentiated, repeats
from bibun.custom.instances import assigned, call_method, keep_changes, private_copy, refuse_lasting_changes
from bibun.custom.rules import CustomRule, Rematerialized, filled, users_name
from bibun.ops.complex_parts import conj
from bibun.ops.elementwise import stop_gradient
from bibun.ops.operands import array_operand
from bibun.ops.primitive import NUMBERS, ArrayType, Value, Wrapper, snapshot, type_of
from bibun.ops.random import refusing_draws
from bibun.tape.tracing import Traced, cutting_observer, record
from bibun.trees import flatten

_examples: "weakref.WeakKeyDictionary[type, Examples]" = weakref.WeakKeyDictionary()


class Function:
    """Subclass it with `forward` and `backward`, and call an instance: `y = Square()(x)`.

    `forward` takes arrays, and returns an array or a tuple of them. It may keep on `self` what `backward` needs; each
    call keeps its own. `backward` takes a `Variable` for each output's gradient, and returns one gradient, or None, for
    each input. There `self.inputs` and `self.outputs` are tuples of `Variable`s. Any input or output may be a tree.
    """

    __slots__ = ("__dict__", "__weakref__", "_declared")
    _declared: dict[str, bool]
    """The attributes that it had before its first call, and whether each had a value other than None."""
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]

    def forward(self, *inputs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method; write one that takes arrays.")

    def backward(self, *gradients: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no backward method, so it cannot be differentiated.")

    def __call__(self, *inputs: Any) -> Any:
        form, arrays = take_operands(inputs)
        operands, name = list(map(array_operand, arrays)), users_name(type(self).__name__)
        outputs, kept, call = _forward(self, form, [stop_gradient(x) for x in operands])
        settings = (x for at, x in enumerate(kept) if at not in call.derived)
        closes = closes_over_values(outputs, operands, settings)
        results = converted(name, call.both, operands, outputs) if closes else None
        if results is None:
            results = CustomRule(name, len(outputs), call.vjp)(*outputs, *operands, *kept)
        return call.packed(call.outputs.filled(results))


class Call(NamedTuple):
    """All that `backward` needs of one call, apart from arrays: those are its inputs, its outputs and what it kept."""

    before: Function
    after: Function
    inputs: Form
    outputs: Form
    packed: Callable[[tuple[Any, ...]], Any]
    """Gives the tuple of outputs as `forward` returned it."""
    attributes: Attributes
    stateful: bool
    """Whether `forward` left anything on `self`."""
    derived: list[int]
    """Which of the kept arrays are floats that `forward` made."""
    remembered: set[str]
    """The attributes that `forward` read before it assigned them, if it was watched."""
    rerun: Callable[..., "Outcome"] | None = None
    """Where `forward` is called back, this repeats it on real inputs and kept arrays."""

    @property
    def name(self) -> str:
        return type(self.after).__name__

    @property
    def input_count(self) -> int:
        return self.inputs.array_count

    def both(self, inputs: Sequence[Value], outputs: Sequence[Value], gradients: Sequence[Value]) -> tuple[list, list]:
        again, kept, call = _run(self.before, self.inputs, inputs)
        return again, call._backward(len(outputs), [*gradients, *inputs, *outputs, *kept])

    def vjp(
        self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], outputs: Sequence[Value]
    ) -> list[Value]:
        start, count, end = len(gradients), self.input_count, 2 * len(gradients) + self.input_count
        inputs, kept, wanted = operands[:count], self._differentiable(operands), wanted[:count]
        values = [*gradients, *inputs, *outputs, *kept]
        if not any(wanted):
            return [None] * len(operands)
        # What a called-back forward leaves behind exists only when it runs, so its backward is called back too.
        if self.rerun is None or (not self.stateful and any(map(is_differentiated, values))):
            found = attempt(lambda: self._backward(start, values), values)
            if found is not None:
                return found + [None] * len(kept)

        def on_arrays(*arrays: Value) -> list[Value]:
            call, given = self, arrays[start : start + count]
            if self.rerun is not None:
                again, again_kept, call = self.rerun(*given, *arrays[end:])
                _check_repeatable(self.name, again, arrays[start + count : end])
                arrays = (*arrays[:end], *again_kept)
            return filled(call._backward(start, arrays), wanted, given)

        types = [ArrayType(x.shape, x.dtype) for x in compress(inputs, wanted)]
        parts = iter(Callback(f"{self.name}.backward", on_arrays, types)(*values))
        return [next(parts) if flag else None for flag in wanted] + [None] * len(kept)

    def _backward(self, output_count: int, values: Sequence[Value]) -> list[Value]:
        """Run the user's rule. Its Variables stand above the values, so that `.data` keeps their derivatives."""
        nested = any(isinstance(x, Wrapper) and x.level >= 0 for x in values)
        with nesting.transform_level() if nested else nullcontext(-1) as level:
            function, count = private_copy(self.after), self.input_count
            given = [*map(conj, values[:output_count]), *values[output_count : 2 * output_count + count]]
            variables = [Variable.wrap(x, level + 1) for x in given]
            vars(function).update(self.attributes.filled(values[output_count:], _wrapper(level + 1)))
            inputs, outputs = variables[output_count : output_count + count], variables[output_count + count :]
            vars(function).update(inputs=self.inputs.filled(inputs), outputs=self.outputs.filled(outputs))
            returned = call_method(function, "backward", self.outputs.filled(variables[:output_count]))
            parts = self.inputs.gradients_in(returned, f"{self.name}.backward")
            parts = [None if x is None else conj(snapshot(leaving(x, level))) for x in parts]
        for position, (part, x) in enumerate(zip(parts, values[output_count:], strict=False)):
            if part is not None and not _broadcasts_to(x.shape, part.shape):
                raise ValueError(
                    f"{self.name}.backward gave a gradient of shape {part.shape} for input array {position}, which has "
                    f"shape {x.shape}. It must have the input's shape, or one that the input broadcasts to."
                )
        return parts

    def _differentiable(self, operands: Sequence[Value]) -> list[Value]:
        """The kept arrays. If `backward` is itself differentiated, those that `forward` made depend on the inputs."""
        inputs, kept = operands[: self.input_count], list(operands[self.input_count :])
        if not self.derived or not any(isinstance(x, Wrapper) and x.level >= 0 for x in inputs):
            return kept
        known = [kept[index] for index in self.derived]

        def derived(*values: Value) -> list[Value]:
            again = _run(self.before, self.inputs, values).kept
            return [again[index] for index in self.derived]

        def body(*values: Value) -> list[Value]:
            try:
                with dialect.active(), refusing_draws("its forward draws random numbers"):
                    tape, captured = record(derived, list(map(type_of, values)))
            except Exception as error:
                raise TypeError(
                    f"a higher derivative of {self.name} needs the derivative of the floats that its forward keeps on "
                    "self, but forward cannot be traced. In backward, compute them from self.inputs and self.outputs."
                ) from error
            results = tape.replay([*values, *captured])
            varying = [isinstance(y, Wrapper) for y in results]
            _check_repeatable(self.name, list(compress(results, varying)), list(compress(known, varying)))
            return results

        for index, x in zip(self.derived, Rematerialized("kept", len(known), body)(*known, *inputs), strict=True):
            kept[index] = x
        return kept


class Outcome(NamedTuple):
    outputs: list[Value]
    kept: list[Value]
    call: Call


def _forward(function: Function, form: Form, values: list[Value]) -> Outcome:
    watched = any(isinstance(x, Wrapper) and x.level > 0 for x in values)
    outcome = attempt(lambda: _run(function, form, values, watched), [*values, *flatten(vars(function))[0]])
    if outcome is None or any(map(hides_arrays, flatten(assigned(outcome.call.before, outcome.call.after))[0])):
        return _call_back(function, form, values)
    if type(function) in _examples:
        _examples[type(function)].offer(values)
    call = outcome.call
    keep_changes(function, assigned(call.before, call.after), call.remembered, [*values, *outcome.kept])
    return outcome


def _run(function: Function, form: Form, values: Sequence[Value], watched: bool = False) -> Outcome:
    """Run `forward` on copies of the function and the values, so that no call can disturb another."""
    before, after, given = private_copy(function), private_copy(function), list(map(snapshot, values))
    old = flatten(vars(before))[0]
    with noting_reads(after) if watched else nullcontext(set[str]()) as remembered:
        returned = call_method(after, "forward", form.filled(given))
    several = isinstance(returned, tuple | list)
    output_form, outputs = take_operands(trees := returned if several else [returned])
    if not outputs or any(tree is None for tree in trees):
        raise TypeError(f"{type(function).__name__}.forward must return an array or a tuple of them, not {returned}.")
    held = set(map(id, flatten(vars(after))[0]))
    known = {id(y): len(values) + index for index, y in enumerate(outputs) if type(y) not in NUMBERS}
    known |= {id(x): index for index, x in enumerate(given) if id(x) in held and _is_unchanged(x, values[index])}
    attributes, kept, derived = take_arrays(vars(after), len(values) + len(outputs), known, set(map(id, old)))
    stateful = bool(held.difference(map(id, old)) or assigned(before, after))
    packed = getattr(type(returned), "_make", tuple) if several else itemgetter(0)
    call = Call(before, after, form, output_form, packed, attributes, stateful, derived, remembered)
    return Outcome(list(map(entering, outputs)), kept, call)


def _call_back(function: Function, form: Form, values: list[Value]) -> Outcome:
    """Put a `forward` that cannot take these values behind a cut or a primitive that calls it on real arrays."""
    template, count, name = private_copy(function), len(values), f"{type(function).__name__}.forward"
    attributes, settings, _ = take_arrays(vars(template), 0, {}, set(map(id, flatten(vars(template))[0])))
    latest: list[Any] = [None]

    def run(*arrays: Value, watched: bool = False) -> Outcome:
        instance = private_copy(template)
        arrays = tuple(map(snapshot, arrays))  # A compiled step reuses the memory of a callback's operands.
        vars(instance).update(attributes.filled(list(map(nesting.read_only, arrays[count:])), _wrapper(0)))
        latest[0] = arrays, (outcome := _run(instance, form, arrays[:count], watched))
        return outcome

    def rerun(*arrays: Value) -> Outcome:
        previous = latest[0]
        return previous[1] if previous and all(map(_is_unchanged, previous[0], arrays)) else run(*arrays)

    def run_first(*arrays: Value) -> tuple[list[Value], Call]:
        outputs, _, call = run(*arrays, watched=True)
        return list(map(snapshot, outputs)), call._replace(rerun=rerun)

    if (observer := cutting_observer([*values, *settings])) is not None:
        results, call = observer.call(name, run_first, [*values, *settings])
    else:
        outputs, call = _examples.setdefault(type(function), Examples()).try_out(name, run_first, values, settings)
        latest[0] = None
        results = Callback(name, lambda *arrays: run(*arrays).outputs, list(map(type_of, outputs)))(*values, *settings)
    refuse_lasting_changes(function, assigned(call.before, call.after), call.remembered, "it cannot be traced")
    for_backward = attributes.shifted(count + len(results))
    return Outcome(list(results), settings, call._replace(attributes=for_backward, derived=[]))


def _is_unchanged(x: Value, original: Value) -> bool:
    if isinstance(x, Traced):
        return x.index == original.index
    return x.value is original.value if isinstance(x, Batched) else x.tobytes() == original.tobytes()


def _check_repeatable(name: str, again: Sequence[Value], first: Sequence[Value]) -> None:
    if not repeats(again, first):
        raise RuntimeError(
            f"{name}.forward had to run again to restore what it keeps on self, and it gave other values. "
            "Make it depend on its inputs alone: draw random numbers outside, and pass them in."
        )


def _broadcasts_to(shape: Sequence[int], wider: Sequence[int]) -> bool:
    return len(shape) <= len(wider) and all(n in (1, m) for n, m in zip(shape[::-1], wider[::-1], strict=False))


def _wrapper(level: int) -> Callable[[Value], Variable]:
    return lambda x: Variable.wrap(x, level)

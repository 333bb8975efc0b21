"""In-place writes on values that are never written to.

A write computes a new value and rebinds the array at it. So that views behave as NumPy's do, each remembers the step
that made it from its parent: a write climbs these steps to the owner of the memory, and its other views then follow.
"""

import weakref
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bibun.ops.complex_parts import Component
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.recording import running_trace
from bibun.ops.shaping import Reshape, broadcast, cast, converted, reshape, spread_to
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import Region, place, window


class RunTimeView:
    """A step that picks a part by an integer that is known only at run time, as `x[i]` does in a loop."""

    items: tuple[Any, ...]
    """The index, as the user wrote it."""

    def __call__(self, x: Value) -> Value:
        raise NotImplementedError

    def written(self, x: Value, part: Value) -> Value:
        """A copy of `x` with `part` in this place."""
        raise NotImplementedError

    def example(self, memory: np.ndarray) -> np.ndarray:
        """NumPy's view of `memory`, for any one value of the integer."""
        raise NotImplementedError


class Ravel(Reshape):
    """The step of `np.ravel`, which is a view only of row-major memory with no gaps."""

    def __call__(self, *operands: Value, **params: Any) -> Value:
        return reshape(*operands, **params)


ravel = Ravel()


class Guess(np.ndarray):
    """A `layout` that is one of several, according to the branch that is taken at run time."""


class Origin(NamedTuple):
    parent: "Mutable"
    primitive: Any
    """A primitive that `views`, or a `RunTimeView`."""
    params: dict[str, Any]

    def apply(self, value: Value) -> Value:
        return self.primitive(value, **self.params)

    def example(self, memory: np.ndarray) -> np.ndarray:
        if self.primitive is ravel:
            return memory.ravel()
        if isinstance(self.primitive, Component):
            return memory
        return self.primitive.example(memory) if isinstance(self.primitive, RunTimeView) else self.apply(memory)

    def may_copy(self) -> bool:
        """Whether NumPy gives a view or a copy according to the layout."""
        if self.primitive is not reshape:
            return self.primitive is ravel
        old, new = ([n for n in shape if n != 1] for shape in (self.parent.shape, self.params["shape"]))
        return len(old) > 1 and old != new


class Mutable(Wrapper):
    """A wrapper that can be rebound. A new one sets `_origin` and `_views` to None."""

    __slots__ = ("__weakref__", "_origin", "_views")
    _origin: Origin | None
    _views: "dict[int, weakref.ref[Mutable]] | None"

    def rebind(self, value: Any) -> None:
        """Take over `value`, a wrapper of the same level, shape and dtype."""
        raise NotImplementedError

    def concretize(self) -> Value:
        """What this wraps, if no derivative or other meaning is lost by unwrapping; otherwise an error."""
        raise NotImplementedError

    def refuse(self, problem: str, remedy: str) -> NoReturn:
        """Raise the error for something that needs this array's contents."""
        raise TypeError(f"{problem} {remedy}")

    def lift(self, value: Value) -> Value:
        """A copy of `value`, which has a lower level, as an array of this kind that can be written into."""
        return self.apply(cast, [value], {"dtype": value.dtype})

    def overwrite(self, region: Region, part: Value) -> bool:
        """Write `part` into this array's own memory if nothing else can see that, and say whether it did."""
        return False

    def mark_as_array(self) -> None:
        """Be a 0-d array, which `+=` changes, although most operations give a scalar, which `+=` replaces."""

    def layout(self) -> np.ndarray:
        """A stand-in for the memory that NumPy would have here, to learn which reshapes copy."""
        return np.empty(self.shape, bool)

    def follow(self, origin: Origin) -> None:
        """Become a view."""
        self._origin = origin
        parent, key = origin.parent, id(self)
        if parent._views is None:
            parent._views = {}
        siblings = parent._views
        siblings[key] = weakref.ref(self, lambda _: siblings.pop(key, None))

    def unfollow(self) -> None:
        if self._origin is not None and self._origin.parent._views:
            self._origin.parent._views.pop(id(self), None)
        self._origin = None

    def children(self) -> "list[Mutable]":
        return [child for reference in list((self._views or {}).values()) if (child := reference()) is not None]


def view(primitive: Any, x: Value, **params: Any) -> Value:
    """Apply `reshape`, `transpose`, `broadcast`, `window`, `real` or `imag` where NumPy would give a view."""
    result = primitive(x, **params)
    if isinstance(x, Mutable) and isinstance(result, Mutable) and result.level == x.level:
        result.follow(Origin(x, primitive, params))
    return result


def copy(x: Value) -> Value:
    """The last step of a function that copies in NumPy, where its work ends in a view."""
    return cast(x, dtype=x.dtype)


def as_array(result: Value) -> Value:
    """The last step of a function for which NumPy gives a 0-d array rather than a scalar."""
    if isinstance(result, Mutable) and not result.shape:
        result.mark_as_array()
    return result


def as_scalar(result: Any) -> Any:
    """A 0-d array as a scalar, which no later write reaches. Anything else stays as it is."""
    if isinstance(result, Wrapper):
        return result if result.shape or result.is_scalar else copy(result)
    return result[()] if isinstance(result, np.ndarray) and not result.shape else result


def family(member: Mutable, *, writing: bool = False) -> list[Mutable]:
    """The owner of `member`'s memory, then all its live views, each after its parent."""
    if member._origin is None and not member._views:
        return [member]
    root = member
    while root._origin is not None:
        root = root._origin.parent
    members = [root]
    for parent in members:
        members += parent.children()
    if not any(each._origin and each._origin.may_copy() for each in members):
        return members
    memory = root.layout()
    if writing and isinstance(memory, Guess):
        member.refuse(
            "the branches of a cond lay this array out differently, so NumPy's reshape of it may or may not be a view.",
            "Before writing, take a .copy() of the cond's result, or of the reshaped array.",
        )
    members = _sharing_memory(root, memory)
    return members if any(each is member for each in members) else family(member, writing=writing)


def _sharing_memory(root: Mutable, whole: np.ndarray) -> list[Mutable]:
    """Let go of the reshapes that NumPy would have copied, and return the rest of the family."""
    found = [(root, whole)]
    for parent, memory in found:
        for child in parent.children():
            assert child._origin is not None
            part = child._origin.example(memory)
            if child._origin.may_copy():
                _settle_gaps(parent)
            if np.may_share_memory(part, memory):
                found.append((child, part))
            else:
                child.unfollow()
    return [each for each, _ in found]


def _settle_gaps(array: Mutable) -> None:
    """Whether a slice leaves gaps may depend on a varying length. Comparing the two makes that a condition."""
    while (origin := array._origin) is not None:
        array = origin.parent
        for walk in origin.params["region"].walks if "region" in origin.params else ():
            if len(array.shape) > 1:
                bool(walk.length * abs(walk.step) == array.shape[walk.axis])


def is_contiguous(x: Value) -> bool:
    """Whether NumPy would hold `x` row by row, with no gaps."""
    return memory_of(x).flags.c_contiguous


def memory_of(x: Value) -> np.ndarray:
    """An array that lies in memory as NumPy would hold `x`. Its dtype and contents mean nothing."""
    steps = []
    while isinstance(x, Mutable) and x._origin is not None:
        steps.append(x._origin)
        x = x._origin.parent
    memory = x.layout() if isinstance(x, Mutable) else np.asarray(x)
    for step in reversed(steps):
        memory = step.example(memory)
    return memory


def _copy_like(x: Any, model: Any) -> np.ndarray:
    result = np.empty_like(model, x.dtype, shape=np.broadcast_shapes(x.shape, model.shape))
    result[...] = x
    return result


copy_like = Elementwise(_copy_like, [1, None], "copy_like")
"""A copy of its first operand, laid out like its second. A tape takes it as a plain copy, and notes the model."""


def laid_out_like(root: Mutable, value: Any) -> Value:
    """`value` with `root`'s order in memory, which decides which reshapes are views. A write must not change it."""
    if len(root.shape) < 2 or not isinstance(value, Mutable):
        return value
    if running_trace() is None:
        old, new = root.layout(), value.layout()
        if old.strides == new.strides or (old.flags.c_contiguous and new.flags.c_contiguous):
            return value
    return copy_like(value, stop_gradient(root))


def assign(target: Mutable, value: Value) -> None:
    """Do `target[...] = value`."""
    while isinstance(value, Mutable) and value.level > target.level:
        value = value.concretize()
    value = spread_to(converted(value, target.dtype), target.shape)
    if not (isinstance(value, Wrapper) and value.level == target.level):
        value = target.lift(value)
    root, *views = family(target, writing=True)
    while target._origin is not None:
        target, primitive, params = target._origin
        if primitive is broadcast or (primitive is window and params["region"].overlapping()):
            raise ValueError(
                "cannot write into a broadcast or sliding view, whose elements share memory; copy it first."
            )
        if primitive is window:
            value = place(target, value, add=False, **params)
        elif isinstance(primitive, RunTimeView | Component):
            value = primitive.written(target, value)
        else:
            value = primitive.transpose(value, target, **params)  # A permutation's transpose is its inverse.
    root.rebind(laid_out_like(root, value))
    for each in views:
        assert each._origin is not None
        each.rebind(each._origin.apply(each._origin.parent))

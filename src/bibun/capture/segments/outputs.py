"""Writes the code that repeats a segment's effects, and builds the private objects that escape from it."""

import collections
import functools
import operator
import types
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.variable import Parameter, Variable
from bibun.backends.guards import MISSING, attribute
from bibun.capture.assumptions import SharesMemory
from bibun.capture.bodies.identities import are_same, identity_of, share_memory
from bibun.capture.flow.overlaps import Overlaps
from bibun.capture.heap.inputs import Inputs
from bibun.capture.heap.layouts import owner_of
from bibun.capture.heap.overlay import Effect
from bibun.capture.heap.twins import Computed, VariableTwin
from bibun.capture.heap.unions import UNIONS, restored, tag_of
from bibun.capture.heap.values import (
    ATOMS,
    C_METHODS,
    Surrogate,
    Unbuildable,
    builtin_base,
    is_constant,
    is_plain_array,
    slot_names,
)
from bibun.capture.interpreter.operands import VIEWS, ArrayMethod, Interpreted, referent, view_name
from bibun.capture.origins import Origin, origin_of_function
from bibun.capture.segments.code_text import CodeText
from bibun.dialect.table import StandIn
from bibun.ops import path_conditions
from bibun.ops.gathering import require
from bibun.ops.primitive import Wrapper, type_of
from bibun.ops.sizes import Size, sizes_in, substituted
from bibun.ops.views import RunTimeView, family
from bibun.tape.tracing import Traced, refuse

_VARIABLE_FIELDS = [
    name for base in Variable.__mro__[:-1] for name in vars(base).get("__slots__", ()) if name != "__weakref__"
]
_FILLED_BY = {
    **dict.fromkeys((list, collections.deque), "extend"),
    **dict.fromkeys((set, dict, collections.OrderedDict, collections.defaultdict), "update"),
}
_IMMUTABLE = (np.dtype, np.generic, operator.itemgetter, operator.attrgetter, types.GenericAlias)
_C_FIELDS = {collections.defaultdict: "default_factory", types.CellType: "cell_contents"}
_IS_A_VIEW = (
    "a loop or branch leaves a view of an array that the caller has too, but native code could give only a copy. "
    "Take the view with .copy()."
)
_BY_PARTS = {
    slice: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
}


class Gradient(NamedTuple):
    """One that goes to a buffer of its Variable's, which the next call reuses."""

    name: str
    node: int
    owner: str


class Outputs:
    """`lines` run after the tape. In them `r` is the guard's result, and each of `arrays` has been computed."""

    def __init__(self, heap: Inputs, overlaps: Overlaps, *, is_final: bool) -> None:
        self.heap, self.code, self.trace, self.is_final = heap, CodeText(), heap.trace, is_final
        self._overlaps = overlaps
        self.lines: list[str] = []
        self.arrays: dict[str, int] = {}
        """The node of each new array, by its name."""
        self.gradients: list[Gradient] = []
        self.built: dict[int, tuple[Any, str]] = {}
        """Each private object that escapes, and its name."""
        self.reached: list[Traced] = []
        """The arrays that have been asked for, shared or not."""
        self._reshaped: set[int] = set()
        """The owners of memory of which a reshape escapes as a copy."""
        self.escaped_earlier: list[Variable] = []
        """The computed Variables among the outputs that have already escaped, at a cut."""

    def add_effects(self) -> None:
        for effect in self.heap.effects.values():
            self.lines.append(self._statement(effect))
        for state in self.heap.variables:
            self._update_variable(state)
        for each in self.heap.computed:
            self._update_computed(each)
        # Gradients go last, since one that is also returned, stored or shared is more than a buffer.
        grads = [state.twin._grad for state in self.heap.variables if state.has_new_grad]
        owners = collections.Counter(map(id, grads))
        for grad in grads:
            if owners[id(grad)] > 1:
                self.build(grad)
        for state in self.heap.variables:
            if state.has_new_grad:
                self._update_grad(state.twin)

    def _statement(self, effect: Effect) -> str:
        owner, *rest = arguments = list(map(self.build, effect.arguments))
        if effect.function is dict.__setitem__ and type(effect.arguments[0]) is dict:
            return f"{owner}[{rest[0]}] = {rest[1]}"
        return f"{self.code.constant(effect.function)}({', '.join(arguments)})"

    def _update_variable(self, state: VariableTwin) -> None:
        twin = state.twin
        if isinstance(twin, Parameter) and (state.has_new_data or (state.has_new_grad and twin._grad is not None)):
            self.heap.stepped.add(id(twin))
        if twin._value is not state.data:
            self.lines.append(f"{self.build(twin)}.data = {self.build(twin.data)}")
        if twin._node is not state.node:
            if twin.creator is not None:
                refuse(
                    f"{self.heap.path(twin)} is changed in place by something that needs a gradient.",
                    "Bind a new Variable (total = total + x), or write the value alone (total.data += x.data).",
                )
            self.lines.append(f"{self.build(twin)}.requires_grad = {twin.requires_grad}")
        if twin._name != state.name:
            self.lines.append(f"{self.build(twin)}.name = {self.build(twin._name)}")

    def _update_computed(self, before: Computed) -> None:
        variable = before.variable
        if variable._value is not before.data:
            self.lines.append(f"{self.build(variable)}.data = {self.build(variable.data)}")
        if variable._grad is not before.grad:
            self.lines.append(f"{self.build(variable)}._grad = {self.build(variable._grad)}")
        if variable._node is None and before.node is not None:
            self.lines.append(f"{self.build(variable)}._node = None")

    def _update_grad(self, twin: Variable) -> None:
        owner, grad = self.build(twin), twin._grad
        if self._is_plain_gradient(grad):
            self.gradients.append(Gradient(name := f"g{len(self.gradients)}", self._node(grad._value), owner))
        else:
            name = self.build(grad)
        self.lines.append(f"{owner}._grad = {name}")
        if grad is not None and (present := path_conditions.of(grad)) is not True:
            self.lines.append(f"if not {self.build(present)}: {owner}._grad = None")

    def _is_plain_gradient(self, grad: Any) -> bool:
        """Whether nothing else can tell it from a copy. After a cut, the code that made it may still hold it."""
        if not isinstance(grad, Variable) or grad._node is not None or grad._name is not None:
            return False
        if grad._exposed and isinstance(grad._value, Traced) and grad._value._origin is not None:
            return False
        if not self.is_final and id(grad) in self.heap.handed_out:
            return False
        return not any(self.heap.is_shared(each) or id(each) in self.built for each in (grad, grad._value))

    def build(self, value: Any) -> str:
        """An expression for what `value` stands for in a later call."""
        kind = type(value)
        if kind in ATOMS or (kind is tuple and not value):
            return self.code.constant(value)
        if kind is Size:
            return self.sized(value)
        for each in (value, kind) if self.heap.definitions else ():
            if isinstance(each, type) and each in self.heap.definitions:
                raise Unbuildable(each)
        if isinstance(value, np.ndarray | Wrapper):
            value = self._as_traced(value)
        if isinstance(value, Traced) and not value.is_scalar:
            self.reached.append(value)
        if (source := self.heap.source(value)) is not None:
            if isinstance(value, Variable) and value.creator is not None:
                self.escaped_earlier.append(value)
            items = self.heap.ownership.take_items(value) if isinstance(value, tuple) else []
            if any(self.heap.current(each) is not each for each in items):
                refuse(
                    f"{source.path} cannot be kept or passed on, as an array in it now holds a transform's values.",
                    "Unpack it, and pass on the arrays.",
                )
            found = self.heap.guards.operand(source)
            return self.code.constant(found) if found is source.value else f"r[{found.slot}]"
        if kind is Interpreted:
            return self.build(value.function)
        if is_constant(value) or kind is ArrayMethod or isinstance(value, _IMMUTABLE):
            return self._bound_builtin(value) if kind is types.BuiltinMethodType else self.code.constant(value)
        if id(value) not in self.built:
            self.built[id(value)] = (value, name := f"v{len(self.built)}")
            if isinstance(value, Wrapper):
                self._build_array(name, value)
                self._restore_identity(name, value)
            else:
                self._build_object(name, value)
        return self.built[id(value)][1]

    def sized(self, value: Any) -> str:
        """An expression for a constant, with the call's lengths in place of any sizes in it."""
        name = self.code.constant(value)
        return f"{self.code.constant(substituted)}({name}, unknowns)" if sizes_in(value) else name

    def _bound_builtin(self, method: Any) -> str:
        is_bound = not (method.__self__ is None or is_constant(method.__self__))
        return f"{self.build(method.__self__)}.{method.__name__}" if is_bound else self.code.constant(method)

    def _as_traced(self, array: Any) -> Any:
        array = self.heap.current(array)
        if is_plain_array(array) and not self.heap.is_shared(owner_of(array)):
            return self.heap.promote(array, self.trace.lift(np.False_))
        return array

    def _node(self, value: Any) -> int:
        return self.trace.index_of(value, value.dtype if type_of(value).weak else None)

    def _is_lone_reshape(self, value: Any) -> bool:
        """Then no one can tell a view from a copy, which with sizes cannot be decided."""
        chain = [value]
        while chain[-1]._origin is not None:
            chain.append(chain[-1]._origin.parent)
        if id(chain[-1]) in self._reshaped and not value.is_scalar:
            self.heap.shapes.lengths.fail("it returns a reshape together with another view of the same array")
        if value.is_scalar or any(id(each) in self.built or self.heap.is_shared(each) for each in chain[1:]):
            return False
        if self._overlaps.are_any(self.heap) and self._overlaps.group(self.heap, chain[-1])[1:]:
            return False
        if not (sizes_in(chain[-1].shape) and any(each._origin.may_copy() for each in chain[:-1])):
            return False
        self._reshaped.add(id(chain[-1]))
        return True

    def _build_array(self, name: str, value: Any) -> None:
        if value.level > 0:
            refuse(
                f"a {type_of(value)} from inside a transform or a loop cannot leave it, nor go to a function that "
                "compile does not know.",
                "Return it (has_aux=True), print it with bb.debug_print, or use its .data where it needs no gradient.",
            )
        if isinstance(value, Variable):
            self._build_variable(name, value)
            return
        if self.heap.shapes and self._is_lone_reshape(value):
            self.arrays[name] = self._node(value)
            return
        family(value)  # Reshapes that NumPy would have copied stop being views.
        if id(value) in UNIONS:
            self.arrays |= {name: self._node(value), f"{name}_tag": self._node(tag_of(value))}
            self.lines.append(f"{name} = {self.code.constant(restored)}({name}_tag.item(), {name}.item())")
        elif (origin := value._origin) is None or value.is_scalar:
            self.arrays[name] = self._node(value)
            self.lines += [f"{name} = {name}.item()" if value.weak else f"{name} = {name}[()]"] * value.is_scalar
        elif isinstance(origin.primitive, RunTimeView):
            self.lines.append(f"{name} = {self.build(origin.parent)}[{self.build(origin.primitive.items)}]")
        else:
            self.lines.append(f"{name} = {self.sized(origin._replace(parent=None))}.apply({self.build(origin.parent)})")

    def _restore_identity(self, name: str, array: Any) -> None:
        """Where a loop or branch has only handed on an array that the caller can reach, give that and not a copy."""
        heap = self.heap
        group = self._overlaps.group(heap, array) if heap.identities.are_kept else []
        for at, other in enumerate(group[1:] if group and group[0] is array else ()):
            is_reachable = heap.is_shared(other) or id(other) in self.built
            if not (is_reachable or any(other is flat for flat in heap.flats.values())):
                continue
            pair = identity_of(heap, array), identity_of(heap, other)
            is_same = are_same(*pair) & is_reachable
            require(is_same | ~share_memory(*pair), _IS_A_VIEW, SharesMemory)
            if is_reachable:
                self.arrays[flag := f"{name}_is_{at}"] = self._node(is_same)
                self.lines.append(f"if {flag}.item(): {name} = {self.build(other)}")

    def _build_variable(self, name: str, variable: Variable) -> None:
        constant = self.code.constant
        if variable._exposed or not self.is_final:  # After a cut, the trace must see writes into the real one.
            data = self.build(variable.data)
        else:
            self.arrays[data := f"{name}_value"] = self._node(variable._value)
        fields = {
            key: constant(x) if type(x := getattr(variable, key)) in ATOMS else "None" for key in _VARIABLE_FIELDS
        }
        fields |= {"_value": data, "_grad": self.build(variable._grad)}
        self.lines.append(f"{name} = {constant(object.__new__)}({constant(type(variable))})")
        self.lines += [f"{name}.{key} = {value}" for key, value in fields.items()]
        self._fill(name, variable)
        if variable.requires_grad and variable.creator is None:
            self.lines.append(f"{name}.requires_grad = True")

    def _build_object(self, name: str, value: Any) -> None:
        kind, constant = type(value), self.code.constant
        base = builtin_base(value)
        rows: Any = value[0] if kind is list and len(value) == 1 else None
        is_marked = issubclass(type(rows), Surrogate) and rows.STANDS_FOR is list
        if is_marked or issubclass(kind, Surrogate):
            function, *arguments = (rows if is_marked else value).rebuilt()
            self.lines.append(f"{name} = {constant(function)}{self.listed(arguments)}")
            for child in rows.children.values() if is_marked and not self.is_final else ():
                self.build(child)  # The code may go on using it.
            return
        if base in (tuple, frozenset):
            items = self.listed(base.__iter__(value))
            made = items if kind is tuple else f"{constant(base.__new__)}({constant(kind)}, {items})"
        elif kind is types.MethodType and isinstance(value.__func__, C_METHODS):
            made = f"{constant(value.__func__)}.__get__({self.build(value.__self__)})"
        elif kind in _BY_PARTS:
            made = f"{constant(kind)}{self.listed(getattr(value, part) for part in _BY_PARTS[kind])}"
        elif kind is types.FunctionType and origin_of_function(value) is not Origin.ENGINE:
            self._build_function(name, value)
            return
        elif issubclass(kind, VIEWS):
            mapping = referent(value)
            made = f"{constant(getattr(builtin_base(mapping), view_name(value)))}({self.build(mapping)})"
        elif kind is types.CellType:
            made = f"{constant(kind)}()"
        elif base is functools.partial:
            made = f"{constant(base.__new__)}({constant(kind)}, print)"
        elif issubclass(base, BaseException):
            made = f"{constant(base.__new__)}({constant(kind)}, *{self.build(value.args)})"
        elif base is np.ndarray and not value.dtype.hasobject:
            made = f"{constant(value.copy('K'))}.copy('K')"
        elif base is collections.deque:
            made = f"{constant(base.__new__)}({constant(kind)}); {constant(base.__init__)}({name}, (), {value.maxlen})"
        elif base in (object, types.SimpleNamespace, *_FILLED_BY):
            made = f"{constant(base.__new__)}({constant(kind)})"
        else:
            raise Unbuildable(value)
        self.lines.append(f"{name} = {made}")
        if base in _FILLED_BY:
            items = self.listed(
                base.items(value) if issubclass(base, dict) else base.__iter__(value), pairs=issubclass(base, dict)
            )
            self.lines.append(f"{constant(getattr(base, _FILLED_BY[base]))}({name}, {items})")
        elif base is functools.partial:
            self.lines.append(f"{name}.__setstate__({self.listed((value.func, value.args, value.keywords, None))})")
        self._fill(name, value)
        if self.is_final and isinstance(value, StandIn):
            self.lines.append(f"{name} = {name}.restored()")

    def _build_function(self, name: str, function: types.FunctionType) -> None:
        """Its cells are filled after it is made, as one may hold the function itself."""
        constant, cells = self.code.constant, function.__closure__ or ()
        private = [cell for cell in cells if not self.heap.is_shared(cell) and id(cell) not in self.built]
        for cell in private:
            self.built[id(cell)] = (cell, f"v{len(self.built)}")
            self.lines.append(f"{self.build(cell)} = {constant(types.CellType)}()")
        parts = f"{constant(function.__code__)}, {constant(function.__globals__)}, None, None, {self.listed(cells)}"
        self.lines.append(f"{name} = {constant(types.FunctionType)}({parts})")
        annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"
        for key in ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__doc__", "__module__", annotations):
            self.lines.append(f"{name}.{key} = {self.build(getattr(function, key))}")
        for each in (*private, function):
            self._fill(self.build(each), each)

    def listed(self, items: Any, pairs: bool = False) -> str:
        return f"({''.join(f'{self.listed(item) if pairs else self.build(item)}, ' for item in items)})"

    def keywords(self, named: dict[str, Any]) -> str:
        return f"{{{', '.join(f'{name!r}: {self.build(value)}' for name, value in named.items())}}}"

    def _fill(self, name: str, value: Any) -> None:
        """Give a new object its attributes."""
        for key in (*slot_names(type(value)), *(name for base, name in _C_FIELDS.items() if isinstance(value, base))):
            if (item := attribute(value, key)) is not MISSING:
                self.lines.append(f"object.__setattr__({name}, {key!r}, {self.build(item)})")
        if type(namespace := attribute(value, "__dict__")) is dict and (namespace or not self.is_final):
            if id(namespace) in self.built:
                self.lines.append(f"{name}.__dict__ = {self.build(namespace)}")
                return
            self.built[id(namespace)] = (namespace, own := f"{name}_dict")
            self.lines.append(f"{own} = object.__getattribute__({name}, '__dict__')")
            self.lines += [f"{own}[{key!r}] = {self.build(item)}" for key, item in namespace.items()]

"""Writes the code that builds a call's results and repeats its effects, from the arrays that the tape returns."""

import collections
import types
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.graph import Node, leaves
from bibun.autodiff.variable import Parameter, Variable
from bibun.capture.calls.gradients import Backward, Barrier
from bibun.capture.calls.inputs import Inputs
from bibun.capture.calls.source import Source
from bibun.capture.state.code import Author, author_of, site_of
from bibun.capture.state.slots import MISSING, Attribute, Member, Slot, builtin_base
from bibun.capture.state.stand_ins import VARIABLE_FIELDS, Scene, is_data, is_grad
from bibun.capture.state.values import is_plain_array, is_scalar, members_of
from bibun.ops import path_conditions
from bibun.ops.primitive import ArrayType, Wrapper, type_of
from bibun.ops.views import RunTimeView, family
from bibun.tape.tracing import TRACED_TEXT, CompileError, Traced

_SPENT = Barrier(
    "the function has already called backward(), or changed the parameters that the result came from. "
    "Call backward() inside the function or outside it, but not both."
)
_WRITTEN_IN_C = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_BUILT_IN_STORES = (object, tuple, list, dict, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace)


class Outputs:
    """Use while the stand-ins are still in place, once the function has returned `result`."""

    def __init__(
        self, source: Source, scene: Scene, inputs: Inputs, result: Any, rebound: Sequence[tuple[Slot, Any]]
    ) -> None:
        self.source, self.reach, self.inputs, self.trace = source, scene.reach, inputs, inputs.trace
        self._shared: set[int] = set()
        """The ids of new arrays whose memory two results or stored values share."""
        self._write(result, rebound)
        arrays = [each for each in self._built.values() if isinstance(each, Traced)]
        counts = collections.Counter(id(self._owner(each)) for each in arrays)
        self._shared = {key for key, count in counts.items() if count > 1 and key not in inputs.originals}
        if self._shared:
            self._write(result, rebound)
        self.forward_length = len(self.trace.nodes)
        self._join_graph(rebound)

    def _write(self, result: Any, rebound: Sequence[tuple[Slot, Any]]) -> None:
        self.lines: list[str] = []
        self.fresh: list[tuple[str, int]] = []
        """Each new array's name, and its node on the tape."""
        self.gradients: list[tuple[str, int, Variable]] = []
        """Likewise, for gradients that go to a buffer of their Variable's."""
        self.kept: list[tuple[str, int]] = []
        """Likewise, for buffers of the program's own."""
        self._built: dict[int, Any] = {}
        self._creators: list[Variable] = []

        self.result = self._build(result, "the result", keeps_views=False)
        # Gradients go last, since one that is also returned or stored is more than a buffer.
        for slot, value in sorted(rebound, key=lambda effect: is_grad(effect[0])):
            self._rebind(slot, value)

    def arrays(self) -> list[tuple[str, int]]:
        """The name and node of each array that the tape returns."""
        return [*self.fresh, *self.kept, *((name, index) for name, index, _ in self.gradients)]

    def _rebind(self, slot: Slot, value: Any) -> None:
        owner = self.source.name(slot.owner)
        if is_grad(slot) and self._is_plain_gradient(value):
            name = f"g{len(self.gradients)}"
            self.gradients.append((name, self.trace.index_of(value._value), slot.owner))
            self.lines.append(f"{owner}._grad = {name}")
        elif is_data(slot):
            data = self._build(value, slot.path, keeps_views=True)
            setter = f"{owner}.data = {data}"
            if type_of(value)[:2] == type_of(slot.value)[:2]:
                # The setter has nothing else to do for a Variable with no views.
                self.lines += [f"if {owner}._views or {owner}._origin: {setter}"]
                setter = f"else: {owner}._value = {data}; {owner}._exposed = True"
            self.lines.append(setter)
        else:
            new = self._build(value, slot.path, keeps_views=True)
            self.lines.append(slot.writing(owner, new, self._refer))
        if is_grad(slot) and value is not None and (present := path_conditions.of(value)) is not True:
            self.lines.append(f"if not {self._build(present, slot.path, keeps_views=False)}: {owner}._grad = None")

    def _refer(self, key: Any) -> str:
        """A dict's key may be a Parameter, and in a later call another one."""
        return self.source.name(key) if id(key) in self.reach.holders else self.source.constant(key)

    def _is_plain_gradient(self, value: Any) -> bool:
        if not isinstance(value, Variable) or value._node is not None or value._name is not None:
            return False
        if isinstance(value._value, Traced) and value._exposed and self._stays_a_view(value._value, keeps_views=True):
            return False
        return not any(self._is_known(each) or id(each) in self._built for each in (value, value._value))

    def _is_known(self, value: Any) -> bool:
        """Whether it existed before the call."""
        key, reach = id(value), self.reach
        return key in self.inputs.originals or key in reach.holders or key in reach.anchors or key in reach.frozen

    def _build(self, value: Any, where: str, keeps_views: bool) -> str:
        """An expression for `value`. State `keeps_views` of other state, where results are copies."""
        source = self.source
        if id(value) in self.inputs.originals:
            self.inputs.exported.add(id(original := self.inputs.originals[id(value)]))
            return source.name(original)
        if type(value) is str and TRACED_TEXT in value:
            raise CompileError(
                f"{where} is text made from a traced value, which has no value yet. Return the value and format it "
                "outside, or use bb.debug_print.",
                site_of((), self.reach.codes),
            )
        if is_scalar(value) or isinstance(value, type | np.ufunc):
            return source.constant(value)
        if self._is_known(value):
            return source.constant(value) if id(value) in self.reach.frozen else source.name(value)
        name = source.name(value)
        if id(value) not in self._built:
            self._built[id(value)] = value
            if isinstance(value, Variable):
                self._build_variable(name, value, where, keeps_views)
            elif isinstance(value, Traced) or is_plain_array(value):
                self._build_array(name, value, where, keeps_views)
            else:
                self._build_object(name, value, where, keeps_views)
        return name

    def _build_array(self, name: str, value: Any, where: str, keeps_views: bool) -> None:
        if isinstance(value, Traced) and self._stays_a_view(value, keeps_views):
            origin: Any = value._origin
            step = self.source.constant(origin._replace(parent=None).apply)
            self.lines.append(f"{name} = {step}({self._build(origin.parent, where, keeps_views)})")
            return
        self.fresh.append((name, self.trace.index_of(value, value.dtype if type_of(value).weak else None)))
        if isinstance(value, Traced) and value.scalar:
            self.lines.append(f"{name} = {name}.item()" if value.weak else f"{name} = {name}[()]")

    def _stays_a_view(self, value: Traced, keeps_views: bool) -> bool:
        owner = self._owner(value)
        return owner is not value and (
            id(owner) in self._shared or (keeps_views and id(owner) in self.inputs.originals)
        )

    def _owner(self, value: Any) -> Traced:
        """The array whose memory `value` is a fixed view of, or else `value` itself."""
        family(value)  # Reshapes that NumPy would have copied stop being views.
        while id(value) not in self.inputs.originals:
            if value._origin is None or value.is_scalar or isinstance(value._origin.primitive, RunTimeView):
                break
            value = value._origin.parent
        return value

    def _build_variable(self, name: str, variable: Variable, where: str, keeps_views: bool) -> None:
        constant, data = self.source.constant, variable._value
        fields = dict.fromkeys(VARIABLE_FIELDS, "None")
        fields |= {key: constant(value) for key in fields if is_scalar(value := getattr(variable, key))}
        if variable._exposed:
            fields["_value"] = self._build(data, where, keeps_views)
        else:
            fields["_value"] = f"{name}_value"
            self.fresh.append((fields["_value"], self.trace.index_of(data, data.dtype if type_of(data).weak else None)))
        if variable._grad is not None:
            fields["_grad"] = self._build(variable._grad, f"{where}.grad", keeps_views)
        self.lines.append(f"{name} = new({constant(type(variable))})")
        self.lines += [f"{name}.{key} = {value}" for key, value in fields.items()]
        self._fill(name, variable, where, keeps_views)
        if variable.creator is not None:
            self._creators.append(variable)
        elif variable.requires_grad:
            self.lines.append(f"{name}.requires_grad = True")

    def _build_object(self, name: str, value: Any, where: str, keeps_views: bool) -> None:
        kind, constant = type(value), self.source.constant
        # Only instances of classes written in Python are sure to keep all their state where it can be seen.
        stores = [base for base in kind.__mro__ if base in _BUILT_IN_STORES or base.__flags__ & _WRITTEN_IN_C]
        ours = kind in _BUILT_IN_STORES or author_of(kind.__module__) in (Author.USER, Author.LIBRARY)
        if not ours or isinstance(value, Wrapper) or stores[0] not in _BUILT_IN_STORES:
            self._refuse(f"{where} is a {kind.__name__}, which a compiled function cannot make.")
        if isinstance(value, tuple | list):
            items = enumerate(builtin_base(value).__iter__(value))
            listed = "".join(f"{self._build(item, f'{where}[{i}]', keeps_views)}, " for i, item in items)
            if kind in (tuple, list):
                self.lines.append(f"{name} = ({listed})" if kind is tuple else f"{name} = [{listed}]")
            elif isinstance(value, tuple):
                self.lines.append(f"{name} = tuple.__new__({constant(kind)}, ({listed}))")
            else:
                self.lines.append(f"{name} = list.__new__({constant(kind)}); list.extend({name}, ({listed}))")
        elif kind is dict:
            pairs = [
                f"{self._build(key, where, keeps_views)}: {self._build(item, f'{where}[{key!r}]', keeps_views)}"
                for key, item in value.items()
            ]
            self.lines.append(f"{name} = {{{', '.join(pairs)}}}")
        else:
            self.lines.append(f"{name} = {constant(stores[0])}.__new__({constant(kind)})")
            if isinstance(value, dict):
                items_name = self._build(dict(dict.items(value)), where, keeps_views)
                self.lines.append(f"{constant(builtin_base(value))}.update({name}, {items_name})")
        self._fill(name, value, where, keeps_views)

    def _fill(self, name: str, value: Any, where: str, keeps_views: bool) -> None:
        """Give a new instance its attributes."""
        slots: list[Slot] = [Attribute(value, key, where) for key in getattr(value, "__dict__", ())]
        slots += [Member(value, key, where) for key in members_of(type(value))]
        for slot in slots:
            if (item := slot.get()) is not MISSING:
                built = self._build(item, f"{where}.{slot.key}", keeps_views)
                self.lines.append(slot.writing(name, built, self.source.constant))

    def _join_graph(self, rebound: Collection[tuple[Slot, Any]]) -> None:
        """Give a creator to each new Variable that would have one eagerly."""
        written = self.inputs.written()
        stepped = {id(slot.owner) for slot, new in rebound if (is_data(slot) or is_grad(slot)) and new is not None}
        stepped.update(id(slot.owner) for slot in self.reach.slots() if is_data(slot) and id(slot.value) in written)
        results: list[Variable] = []
        owners: dict[Node, Variable] = {}
        for variable in self._creators:
            found = {} if variable._spent else self._visible_leaves(variable)
            if variable._spent or any(isinstance(each, Parameter) and id(each) in stepped for each in found.values()):
                self._bar(variable, _SPENT)
            else:
                results.append(variable)
                owners |= found
        if not results:
            return
        try:
            backward = Backward(self.trace, results, owners)
        except Exception as error:  # The forward pass is sound, and may be all that the caller wants.
            for variable in results:
                self._bar(variable, Barrier(f"{type(error).__name__}: {error}"))
            return
        self.fresh += [(f"s{index}", index) for index in backward.saved]
        name = self.source.name
        parents = "".join(f"{name(leaf)}._node, " for leaf in backward.leaves)
        saved = "".join(f"s{index}, " for index in backward.saved)
        backward.leaves = []
        attach = self.source.constant(backward.attach)
        self.lines.append(f"{attach}(({''.join(f'{name(each)}, ' for each in results)}), [{parents}], ({saved}))")

    def _visible_leaves(self, variable: Variable) -> dict[Node, Variable]:
        """The leaves under `variable` whose Variables the caller can see."""
        assert variable._node is not None
        owners = {node: node.owner() for node in leaves([variable._node]) if node.owner is not None}
        return {
            node: each
            for node, each in owners.items()
            if each is not None and (self._is_known(each) or id(each) in self._built)
        }

    def _bar(self, variable: Variable, barrier: Barrier) -> None:
        node = barrier.node(ArrayType(variable.shape, variable.dtype))
        self.lines.append(f"{self.source.name(variable)}._node = {self.source.constant(node)}")

    def _refuse(self, problem: str) -> NoReturn:
        raise CompileError(
            f"{problem} It can return and store real arrays, Variables, numbers and "
            "strings, in tuples, lists, dicts and instances of your own classes.",
            site_of((), self.reach.codes),
        )

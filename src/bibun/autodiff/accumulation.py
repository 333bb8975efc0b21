"""How `Variable.backward` adds what the walk finds to each `grad`, and how those are cleared."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from bibun.autodiff import multiple, nesting, presence
from bibun.autodiff.backward import backpropagate
from bibun.autodiff.graph import Node
from bibun.autodiff.storage import Storage
from bibun.ops.devices import DeviceArray, to_device
from bibun.ops.primitive import PLAIN, Value, Wrapper, snapshot
from bibun.ops.views import as_array
from bibun.tape.tracing import Traced

if TYPE_CHECKING:
    from bibun.autodiff.variable import Variable


@np.errstate(all="ignore")
def accumulate(start: "Variable", root: Node, retain_grad: bool, create_graph: bool) -> None:
    """Walk back from `start`, whose node is `root`. No `grad` changes until the walk has succeeded."""
    level, preset = start.level, start.grad
    if preset is None:
        seed = np.ones(start.shape, start.dtype) if root.shape else np.array(1, start.dtype)
    else:
        seed = preset.snapshot() if create_graph else snapshot(preset._value)
    if isinstance(start._value, DeviceArray) and not isinstance(seed, Wrapper):
        seed = to_device(seed, "cuda")
    conditions = presence.conditions(root) if isinstance(start._value, Traced) and not level else {}
    attach = partial(_attach, start) if create_graph else None

    found: dict[Variable, Variable] = {}
    for node, gradient in backpropagate([(root, seed)], attach, not retain_grad):
        if node.owner is None or (owner := node.owner()) is None or owner._node is None:
            continue
        if conditions and conditions[node] is False:  # No loop or branch on the way can reach it.
            continue
        if owner._grad is None and type(gradient) in PLAIN and type(owner._value) in PLAIN and owner not in found:
            found[owner] = owner.wrap(gradient, level)  # The usual case, for which none of the rest matters.
            continue
        # A Variable that was frozen and thawed between two uses has two leaves.
        earlier = found.get(owner, None if node is root and owner is start else owner.grad)
        if earlier is not None:
            gradient = (earlier if create_graph else earlier._value) + gradient
        if isinstance(gradient, Wrapper) and gradient.level > level:
            nesting.refuse_backward()
        if isinstance(owner._value, Traced) and not isinstance(gradient, Wrapper):
            gradient = owner._value.recorder.lift(gradient)  # A traced step may write into a constant gradient too.
        ours = isinstance(gradient, Storage) and gradient.level == level
        found[owner] = as_array(gradient.snapshot()) if ours else owner.wrap(gradient, level)
        if conditions:
            presence.note(found[owner], presence.either(presence.of(earlier), conditions[node]))
    for owner, gradient in found.items():
        owner._grad = gradient


def _attach(start: "Variable", node: Node) -> tuple[Sequence[Value], Value]:
    """A node's operands and result as Variables in the graph, so that its rule is recorded as it runs."""
    operands = [
        value if parent is None or value is parent else start.wrap(value, start.level, parent)
        for value, parent in zip(node.operands, node.parents, strict=True)
    ]
    if type(node.result) is multiple.Extended:  # What was saved is not joined to the graph, so it is computed again.
        return operands, multiple.run_saving(node.primitive, node.wanted, operands, node.params)
    if isinstance(node.result, tuple):
        return operands, start._wrap_results(node, node.result)
    return operands, None if node.result is None else start.wrap(node.result, start.level, node)


def check_inside_transform(start: "Variable") -> None:
    """There `backward` can set the `grad` only of Variables that were made inside."""
    if start._in_transform or _depends_on_users_variables(start._value):
        nesting.refuse_backward()


def _depends_on_users_variables(value: Value) -> bool:
    """Whether the value holds, under its transforms, a Variable whose `grad` a user expects `backward` to set."""
    if isinstance(value, Storage):
        return (value._node is not None and not value._in_transform) or _depends_on_users_variables(value._value)
    if isinstance(value, Traced):
        return value.level > 0 and any(map(_depends_on_users_variables, value.recorder.captured))
    return isinstance(value, nesting.Transformed) and any(map(_depends_on_users_variables, value.sources()))


def clear_gradients(variables: Iterable["Variable"], set_to_none: bool) -> None:
    for variable in variables:
        if set_to_none:
            variable._grad = None
        elif (present := presence.of(variable.grad)) is not False:
            variable.grad = 0
            if present is not True:  # Eagerly it would stay None where a branch that was not taken had left it so.
                presence.keep(variable.grad, present)

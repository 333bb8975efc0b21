"""`Module`: an ordinary object whose attributes are searched for parameters, buffers and other modules."""

import inspect
import textwrap
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np

from bibun.autodiff.variable import Parameter, Variable, clear_gradients
from bibun.capture.origins import container_filter
from bibun.nn.checks import float_dtype, refuse_differentiated
from bibun.ops.calling import call_user
from bibun.ops.devices import checked_device, device_of, to_device
from bibun.ops.operands import array_operand, numeric_array
from bibun.ops.primitive import Wrapper

_COLLECTIONS = (list, tuple, dict, deque, set, frozenset)


class StateError(ValueError, RuntimeError):
    """A state does not fit the module that it was to be loaded into."""


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _no_forward(self: "Module", *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(f"{type(self).__name__} has no forward method, so it cannot be called; define one.")


class Module:
    """The base of layers and models. Assign parameters and layers to attributes, and write `forward`.

    Those in lists, tuples and dicts are found too, and named by index or key, as in `blocks.0.weight`.
    """

    training = True
    _saved_buffers: tuple[str, ...] = ()
    _unsaved_buffers: tuple[str, ...] = ()
    _substitutes: frozenset[int] = frozenset()
    """In the copy that `functional_call` runs, the ids of the arrays that stand in the place of parameters."""
    forward: Callable[..., Any] = _no_forward

    def __init__(self) -> None:
        self.training = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_user(self.forward, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # A transform's own array may take the place, which is how `bb.grad` reaches a layer's weights.
        plain = isinstance(value, np.ndarray | np.generic) or (type(value) is Variable and value.level == 0)
        if plain and isinstance(vars(self).get(name), Parameter):
            raise TypeError(
                f"{type(self).__name__}.{name} is a Parameter, and a {type(value).__name__} in its place would be "
                f"neither trained nor saved. Assign to {name}.data, assign an nn.Parameter, or `del` it first."
            )
        super().__setattr__(name, value)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Set an attribute to an array that is state but is not trained. If `persistent`, it is in `state_dict`."""
        self._assign(name, None if tensor is None else array_operand(tensor))
        saved = [each for each in self._saved_buffers if each != name]
        unsaved = [each for each in self._unsaved_buffers if each != name]
        (saved if persistent else unsaved).append(name)
        self._saved_buffers, self._unsaved_buffers = tuple(saved), tuple(unsaved)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Set an attribute to a `Parameter` or `None`, checking its name and type."""
        if param is not None and not isinstance(param, Parameter):
            raise TypeError(f"{name!r} must be a Parameter or None, but it is a {type(param).__name__}.")
        self._assign(name, param)

    def add_module(self, name: str, module: Any) -> None:
        """Set an attribute to a layer, checking its name and type."""
        if isinstance(module, type) and issubclass(module, Module):
            raise TypeError(f"{name!r} is the class {module.__name__}, not a layer; write {module.__name__}(...).")
        if module is not None and not callable(module):
            raise TypeError(f"{name!r} must be a Module or a function, but it is a {type(module).__name__}.")
        self._assign(name, module)

    def named_children(self) -> Iterator[tuple[str, "Module"]]:
        """The modules directly below this one, with their names."""
        return _distinct(self._members(Module))

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, "Module"]]:
        """This module and all below it, each before its children."""
        seen: set[int] = set()
        waiting: list[tuple[str, Module, tuple[int, ...]]] = [(prefix, self, ())]
        while waiting:
            name, module, ancestors = waiting.pop()
            if id(module) not in (seen if remove_duplicate else ancestors):
                seen.add(id(module))
                yield name, module
                children = reversed(list(module._members(Module)))
                waiting += [(_join(name, key), child, (*ancestors, id(module))) for key, child in children]

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters, with their keys."""
        return self._collect(lambda module: module._members(Parameter), prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """The buffers, with their keys."""
        return self._collect(Module._buffers, prefix, recurse, remove_duplicate)

    def children(self) -> Iterator["Module"]:
        """The modules directly below this one."""
        return (child for _, child in self.named_children())

    def modules(self, remove_duplicate: bool = True) -> Iterator["Module"]:
        """This module and all below it."""
        return (module for _, module in self.named_modules("", remove_duplicate))

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, even if several layers share it."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Any]:
        """The arrays given to `register_buffer`."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> "Module":
        """The module with a dotted name, such as `blocks.0`."""
        return self._look_up("modules", target)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with this key."""
        return self._look_up("parameters", target)

    def get_buffer(self, target: str) -> Any:
        """The buffer with this key."""
        return self._look_up("buffers", target)

    def apply(self, fn: Callable[["Module"], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch normalization to training, here and below."""
        if not isinstance(mode, bool):
            raise ValueError(f"train() takes True or False, but got {type(mode).__name__}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Switch dropout and batch normalization to prediction, here and below."""
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's gradient."""
        clear_gradients(self.parameters(), set_to_none)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze every parameter."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def to(self, device: Any = None, dtype: Any = None) -> Self:
        """Move the parameters, gradients and buffers to "cuda" or "cpu", and convert the float ones to `dtype`.

        Either may be given alone, without its keyword.
        """
        if dtype is None and not str(device).startswith(("cpu", "cuda", "mps")):
            device, dtype = None, device
        dtype = None if dtype is None else float_dtype(dtype)
        if device is not None:
            self._move(checked_device(device))
        if dtype is None:
            return self
        converted: dict[int, tuple[Any, Any]] = {}  # A buffer that layers share stays shared.
        for module in self.modules():
            for name, value in (*module._members(Parameter), *module._buffers()):
                if value.dtype.kind != "f" or value.dtype == dtype:
                    continue
                if isinstance(value, Variable):
                    grad, value.data = value.grad, value.data.astype(dtype)
                    value.grad = None if grad is None else grad.data.astype(dtype)
                else:
                    setattr(module, name, converted.setdefault(id(value), (value, value.astype(dtype)))[1])
        return self

    def cuda(self) -> Self:
        return self.to("cuda")

    def cpu(self) -> Self:
        return self.to("cpu")

    def half(self) -> Self:
        return self.to(np.float16)

    def float(self) -> Self:
        return self.to(np.float32)

    def double(self) -> Self:
        return self.to(np.float64)

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of each parameter and persistent buffer, under PyTorch's keys. Training on does not change it."""
        return {key: _contents(value).copy() for key, value in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> IncompatibleKeys:
        """Copy arrays into the parameters and buffers, in place. If anything does not fit, nothing changes.

        With `strict=False`, missing and unexpected keys are returned rather than raised.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"load_state_dict expects a dict of arrays, but got a {type(state_dict).__name__}; "
                "read a file with bb.load(path) first."
            )
        refuse_differentiated("load_state_dict", state_dict.values())
        targets = {key: _contents(value) for key, value in self._state().items()}
        keys = IncompatibleKeys(
            [key for key in targets if key not in state_dict], [key for key in state_dict if key not in targets]
        )
        problems = [
            f"{kind}: {', '.join(map(str, names))}"
            for kind, names in zip(("missing", "unexpected"), keys, strict=True)
            if names and strict
        ]
        staged = {}
        for key in filter(state_dict.__contains__, targets):
            try:
                staged[key] = _fitted(state_dict[key], targets[key])
            except (TypeError, ValueError) as error:
                problems.append(f"{key}: {error}")
        firsts: dict[int, str] = {}
        for key, array in staged.items():
            first = firsts.setdefault(id(targets[key]), key)
            if staged[first] is not array and not np.array_equal(staged[first], array, equal_nan=True):
                problems.append(f"{first} and {key} are tied here, but differ in the state; untie them first")
        if problems:
            listed = "".join(f"\n  {problem}" for problem in problems)
            raise StateError(f"the state does not fit this {type(self).__name__}, so nothing was loaded:{listed}")
        # A source that is part of this module must be read before anything is written.
        own = {id(_owner(target)) for target in targets.values()}
        staged = {key: array.copy() if id(_owner(array)) in own else array for key, array in staged.items()}
        for key, array in staged.items():
            targets[key][...] = array
        return keys

    def extra_repr(self) -> str:
        """The constructor's arguments that are kept as attributes and differ from their defaults."""
        shown = []
        for name, argument in inspect.signature(type(self).__init__).parameters.items():
            value, default = vars(self).get(name, argument.empty), argument.default
            if isinstance(default, bool) and (value is None or isinstance(value, Parameter)):
                value = value is not None
            if _is_simple(value) and not (_is_simple(default) and _distinct_sizes(value) == _distinct_sizes(default)):
                shown.append(f"{name}={value!r}")
        return ", ".join(shown)

    def __repr__(self) -> str:
        own = self.extra_repr()
        lines = [f"({name}): {getattr(child, '__name__', None) or repr(child)}" for name, child in self._shown()]
        if not lines:
            return f"{type(self).__name__}({own})"
        body = "\n".join([own, *lines] if own else lines)
        return f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"

    def _assign(self, name: str, value: Any) -> None:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"a member of a module needs a name that is a string with no dot, but got {name!r}.")
        if name == "training" or callable(getattr(type(self), name, None)):
            raise ValueError(f"{name!r} is already an attribute of {type(self).__name__}; choose another name.")
        setattr(self, name, value)

    def _look_up(self, kind: str, target: str) -> Any:
        found = dict(getattr(self, f"named_{kind}")(remove_duplicate=False))
        if target not in found:
            raise AttributeError(f"{type(self).__name__} has no {target!r} among its {kind}; see named_{kind}().")
        return found[target]

    def _move(self, device: str) -> None:
        """All is copied before anything changes, so that a card with too little memory leaves the module whole."""
        members = [
            (each, *member) for each in self.modules() for member in (*each._members(Parameter), *each._buffers())
        ]
        members = [member for member in members if device_of(_contents(member[2])) != device]
        values = {id(value): value for _, _, value in members}
        moved = {key: to_device(_contents(value), device) for key, value in values.items()}
        grads = {
            key: to_device(value.grad.data, device)
            for key, value in values.items()
            if isinstance(value, Variable) and value.grad is not None
        }
        for module, name, value in members:
            if isinstance(value, Variable):
                value.data, value.grad = moved[id(value)], grads.get(id(value))
            else:
                setattr(module, name, moved[id(value)])

    def _shown(self) -> Iterable[tuple[str, Any]]:
        return self._members(Module)

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        return _search(vars(self).items(), kind, self._substitutes if kind is Parameter else (), "", ())

    def _buffers(self) -> Iterator[tuple[str, Any]]:
        names = self._saved_buffers + self._unsaved_buffers
        for name, value in list(vars(self).items()):
            if name in names and value is not None:
                # `self.count = self.count + 1` leaves a scalar, which cannot be loaded into.
                if not isinstance(value, np.ndarray | Wrapper) and (np.isscalar(value) or isinstance(value, list)):
                    setattr(self, name, np.array(value))
                yield name, getattr(self, name)

    def _collect(
        self, own: Callable[["Module"], Iterable[tuple[str, Any]]], prefix: str, recurse: bool, distinct: bool
    ) -> Iterator[tuple[str, Any]]:
        modules = self.named_modules(prefix, distinct) if recurse else [(prefix, self)]
        found = ((_join(path, name), value) for path, module in modules for name, value in own(module))
        return _distinct(found) if distinct else found

    def _state(self) -> dict[str, Any]:
        def own(module: Module) -> list[tuple[str, Any]]:
            buffers = [item for item in module._buffers() if item[0] in module._saved_buffers]
            return [*module._members(Parameter), *buffers]

        state: dict[str, Any] = {}
        for key, value in self._collect(own, "", recurse=True, distinct=False):
            if state.setdefault(key, value) is not value:
                raise ValueError(f"two members of {type(self).__name__} have the key {key!r}; rename one.")
        return state


@container_filter
def may_hold_members(container: Any) -> bool:
    """Whether a Parameter, a Module or anything that could wrap one is in the container, at any depth.

    It looks only at the set of types on each level, so a long history of numbers is passed over at C's speed.
    """
    level, seen = {id(container): container}, set[int]()
    while level:
        seen.update(level)
        items = list(chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level.values()))
        kinds = set(map(type, items))
        if any(base is Parameter or "__call__" in vars(base) for kind in kinds for base in kind.__mro__):
            return True
        nested = {kind for kind in kinds if issubclass(kind, _COLLECTIONS)}
        level = {id(each): each for each in items if type(each) in nested and id(each) not in seen} if nested else {}
    return False


def _search(
    items: Iterable[tuple[Any, Any]], kind: type, also: Collection[int], path: str, within: tuple[int, ...]
) -> Iterator[Any]:
    """What is of this `kind`, or has its id in `also`, with its dotted name."""
    for key, value in items:
        if callable(value):  # A layer in `bb.compile` or `bb.checkpoint` is still a layer.
            value = inspect.unwrap(value, stop=lambda each: isinstance(each, Module))
        if isinstance(value, kind) or (also and id(value) in also):
            yield _join(path, str(key)), value
        elif isinstance(value, _COLLECTIONS) and (also or may_hold_members(value)) and id(value) not in within:
            name = _join(path, str(key))
            if not isinstance(value, set | frozenset):
                inner = value.items() if isinstance(value, dict) else enumerate(value)
                yield from _search(inner, kind, also, name, (*within, id(value)))
            elif any(isinstance(each, Module | Parameter) for each in value):
                raise TypeError(f"{name!r} is a set, whose members have no names; use a list or a dict.")


def _distinct(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, value in named:
        if id(value) not in seen:
            seen.add(id(value))
            yield name, value


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _contents(value: Any) -> Any:
    return value.data if isinstance(value, Variable) else value


def _owner(array: np.ndarray) -> Any:
    return array if array.base is None else array.base


def _fitted(value: Any, target: np.ndarray) -> np.ndarray:
    """`value` as an array that can be written into `target` with no error and no loss of range."""
    array = numeric_array(_contents(value))
    if array.shape != target.shape:
        raise ValueError(f"expected shape {target.shape}, but got shape {array.shape}")
    if not target.flags.writeable:
        raise ValueError("the module's own array is read-only")
    if array.dtype == target.dtype:
        return array
    if array.dtype.kind == "c" and target.dtype.kind != "c":
        raise ValueError(f"its {array.dtype} values do not fit in {target.dtype}")
    with np.errstate(all="ignore"):
        converted = array.astype(target.dtype)
    lost = np.isinf(converted) & np.isfinite(array) if target.dtype.kind in "fc" else converted != array
    if lost.any():
        raise ValueError(f"its {array.dtype} values do not fit in {target.dtype}")
    return converted


def _is_simple(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(each is None or isinstance(each, int) for each in value)
    return isinstance(value, int | float | str)


def _distinct_sizes(value: Any) -> set[Any]:
    """A stride of (1, 1) is the same as one of 1."""
    return set(value) if isinstance(value, tuple) else {value}

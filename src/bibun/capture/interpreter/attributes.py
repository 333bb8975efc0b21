"""Python's rules for reading and writing attributes, in terms of the heap."""

import ctypes
import functools
import gc
import operator
import types
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING, attribute, entry
from bibun.capture.heap.overlay import Effect
from bibun.capture.heap.values import (
    ATOMS,
    C_FIELDS,
    C_METHODS,
    CACHE,
    IMMUTABLE_TYPE,
    Symbol,
    is_plain_array,
    stands_for_numpy,
)
from bibun.capture.interpreter.operands import ArrayMethod, Operands
from bibun.capture.origins import Origin, origin_of, origin_of_class, origin_of_function
from bibun.ops import path_conditions
from bibun.ops.primitive import Wrapper
from bibun.ops.recording import running_trace
from bibun.ops.sizes import Size

_GET_ATTRIBUTE_SLOT = 58  # Py_tp_getattro
_METHOD_DESCRIPTOR = 1 << 17  # Py_TPFLAGS_METHOD_DESCRIPTOR
_slot_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(("PyType_GetSlot", ctypes.pythonapi))
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_NEVER_CHANGE = frozenset([*ATOMS, *C_METHODS, *C_FIELDS, property, staticmethod, classmethod])
_BOUND_AS_METHODS = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)


class Attributes(Operands):
    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self.private_globals: dict[int, Any] = {}
        """By id, the dicts that the traced code made and gave to `eval`."""

    def library_value(self, value: Any) -> Any:
        """A global of a library, which nobody rebinds, though its contents may change."""
        return value if _is_frozen(value) else self.heap.pin(value)

    def lookup(self, kind: type, name: str, after: type | None = None) -> Any:
        """What a class or its bases define, or MISSING. `after` is for `super`."""
        bases = kind.__mro__ if after is None else kind.__mro__[kind.__mro__.index(after) + 1 :]
        for base in bases:
            namespace, origin = _namespaces[base]
            if origin is Origin.USER or (origin is not Origin.ENGINE and name in namespace):
                found = self.heap.get(entry, self._class_dict(base, namespace), name)
            elif type(found := namespace.get(name, MISSING)) not in _NEVER_CHANGE:
                found = self.library_value(found)
            if found is not MISSING:
                return found
        return MISSING

    def _class_dict(self, kind: type, namespace: dict[str, Any]) -> dict[str, Any]:
        holder = self.heap.definitions.get(kind)
        return self.heap.pin(namespace) if holder is None else self.heap.reach(namespace, holder)

    def special(self, value: Any, name: str) -> Any:
        """A method as an operator finds it, on the class alone; or MISSING."""
        found = self.lookup(kind := self._class_of(value), name)
        return found if found is MISSING or found is None else self.bind(found, value, kind)

    def _class_of(self, value: Any) -> type:
        return type(value.value if type(value) is Symbol else self.fix(value) if type(value) is Size else value)

    def bind(self, found: Any, instance: Any, owner: type) -> Any:
        """Apply the descriptor protocol. `instance` is MISSING for an attribute of the class."""
        kind = type(found)
        if kind.__flags__ & _METHOD_DESCRIPTOR or kind is CACHE:
            return found if instance is MISSING else _method(found, instance)
        if kind is staticmethod:
            return self.heap.pin(found.__func__)
        if kind is classmethod or kind is types.ClassMethodDescriptorType:
            return types.MethodType(self.heap.pin(getattr(found, "__func__", found)), owner)
        if kind is property or kind in C_FIELDS or kind is _TUPLE_GETTER:
            return found if instance is MISSING else self._get_field(found, instance)
        if kind in ATOMS or kind is Symbol or (getter := self.lookup(kind, "__get__")) is MISSING:
            return found
        return self.call(getter, (found, None if instance is MISSING else instance, owner))

    def _get_field(self, field: Any, instance: Any) -> Any:
        if type(field) is property:
            if field.fget is None:
                raise AttributeError(f"property of {type(instance).__name__!r} object has no getter")
            return self.call(self.heap.pin(field.fget), (instance,))
        if type(field) is _TUPLE_GETTER:
            return self.item(instance, field.__reduce__()[1][0])
        name = field.__name__
        if name == "__class__":
            return self.type_of(instance)
        if type(instance) is Symbol and name in ("dtype", "shape", "ndim", "size"):  # Its type alone decides these.
            return getattr(instance.value, name)
        if type(instance) is Symbol:
            return (
                self.call(field.__get__, (instance,)) if name in ("real", "imag") else getattr(self.fix(instance), name)
            )
        if isinstance(instance, type):
            return self.heap.pin(found) if type(found := field.__get__(instance)) is types.MappingProxyType else found
        if isinstance(instance, Variable) and origin_of_class(field.__objclass__) is Origin.ENGINE:
            return field.__get__(instance)
        if (found := self.heap.get(attribute, instance, name)) is MISSING:
            if type(instance) is types.CellType:
                raise ValueError("Cell is empty")
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        return found

    def get_attribute(self, value: Any, name: str) -> Any:
        kind = self._class_of(value)
        if kind is types.ModuleType:
            return self._get_from_module(value, name)
        if issubclass(kind, Wrapper | np.ndarray) and (found := self._get_from_array(value, name)) is not MISSING:
            return found
        if kind is super:
            if (found := self.lookup(value.__self_class__, name, value.__thisclass__)) is MISSING:
                raise AttributeError(f"'super' object has no attribute {name!r}")
            return self.bind(
                found, MISSING if value.__self__ is value.__self_class__ else value.__self__, value.__self_class__
            )
        if kind is types.MethodType:
            return (
                getattr(value, name) if name in ("__self__", "__func__") else self.get_attribute(value.__func__, name)
            )
        getter = self.lookup(kind, "__getattribute__")
        try:
            if type(getter) is not types.WrapperDescriptorType:
                return self.call(getter, (value, name))
            if issubclass(kind, type):
                return self._get_from_class(value, name)
            if _has_plain_attributes(getter.__objclass__):
                return self.get_plainly(value, name)
            return self.unknown(getattr, (value, name))
        except AttributeError:
            if (fallback := self.special(value, "__getattr__")) is MISSING:
                raise
        return self.call(fallback, (name,))

    def get_plainly(self, value: Any, name: str) -> Any:
        """`object.__getattribute__`."""
        found = self.lookup(kind := self._class_of(value), name)
        if not self._is_data_descriptor(found) and kind.__dictoffset__:
            own = self.heap.get(entry, self.heap.get(attribute, value, "__dict__"), name)
            if own is not MISSING:
                return self.original(own)
        if found is MISSING:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return self.bind(found, value, kind)

    def _is_data_descriptor(self, found: Any) -> bool:
        kind = type(found)
        return kind is not types.FunctionType and kind not in ATOMS and hasattr(kind, "__set__")

    def _get_from_class(self, kind: type, name: str) -> Any:
        if not self._is_data_descriptor(meta := self.lookup(type(kind), name)):
            if (found := self.lookup(kind, name)) is not MISSING:
                return self.bind(found, MISSING, kind)
            if meta is MISSING:
                raise AttributeError(f"type object {kind.__name__!r} has no attribute {name!r}")
        return self.bind(meta, kind, type(kind))

    def _get_from_module(self, module: types.ModuleType, name: str) -> Any:
        namespace = vars(module)
        if name not in namespace and origin_of(namespace) is not Origin.USER:
            found = getattr(module, name)  # Packages import their parts on first use.
            if name not in namespace:
                return self.library_value(found)
        # What a module of Python's own reads from another, such as `sys.stdout`, anyone may have rebound.
        if (found := self.get_global(namespace, name, is_state=not self.in_bibun)) is not MISSING:
            return found
        if (fallback := self.get_global(namespace, "__getattr__")) is not MISSING:
            return self.call(fallback, (name,))
        return self.get_plainly(module, name)

    def get_global(self, namespace: dict[str, Any], name: str, *, is_state: bool = False) -> Any:
        if id(namespace) in self.private_globals:
            return self.heap.get(entry, namespace, name)
        if _LAZY_IMPORT is not None and type(namespace.get(name)) is _LAZY_IMPORT:
            eval(name, namespace)
        if self.in_library and not is_state and origin_of(namespace) is not Origin.USER:
            return self.library_value(namespace.get(name, MISSING))
        return self.heap.get(entry, self.heap.pin(namespace), name)

    def _guard_method(self, kind: type, name: str) -> None:
        """`lookup` takes the engine's classes to be constant, but users do replace the methods of `Variable`."""
        for base in kind.__mro__:
            if self.heap.get(entry, self._class_dict(base, _namespaces[base][0]), name) is not MISSING:
                return

    def _get_from_array(self, array: Any, name: str) -> Any:
        """MISSING for what a subclass adds, and for arrays that have no twin."""
        array = self.heap.current(array)
        if isinstance(array, np.ndarray) and self.heap.is_shared(array):
            return MISSING
        found = self.lookup(type(array), name)
        if stands_for_numpy(array) and not self.in_bibun:
            kind = self.type_of(array)
            if name == "__class__":
                return kind
            if not hasattr(kind, name) and not kind.__dictoffset__:
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
            if found is MISSING or (type(found) is property and callable(getattr(kind, name, None))):
                is_method = callable(getattr(kind, name, None))
                return _method(ArrayMethod(name), array) if is_method else self.unknown(getattr, (array, name))
        if type(found) is types.FunctionType and isinstance(array, Variable) and not self.in_library:
            self._guard_method(type(array), name)
        if type(found) is types.FunctionType and origin_of_function(found) is not Origin.ENGINE:
            return MISSING
        if type(found) in _BOUND_AS_METHODS:
            return _method(ArrayMethod(name), array)
        if not isinstance(array, Variable):
            return getattr(array, name)
        if type(found) is not property or not _is_engines(found.fget):
            return MISSING
        if name == "name" and self.heap.is_shared(array):
            self.fix(self.heap.get(attribute, array, "_name"))
        value = getattr(array, name)
        if name == "grad" and value is not None:
            self.heap.handed_out[id(value)] = value
            if not self.in_bibun:
                path_conditions.insist(value)
        return value

    def set_attribute(self, value: Any, name: str, new: Any) -> None:
        """With MISSING, delete it."""
        kind, is_deleted = self._class_of(value), new is MISSING
        setter = self.lookup(kind, "__delattr__" if is_deleted else "__setattr__")
        if type(setter) is not types.WrapperDescriptorType:
            self.call(setter, (value, name) if is_deleted else (value, name, new))
        elif issubclass(kind, type) and not is_deleted and not self._is_data_descriptor(self.lookup(kind, name)):
            namespace, origin = _namespaces[value]
            if origin is Origin.ENGINE or (origin is not Origin.USER and name not in namespace):
                self.unknown(setattr, (value, name, new))
            else:
                self.heap.set(
                    entry, self._class_dict(value, namespace), name, Effect(type.__setattr__, (value, name, new))
                )
        elif name in ("real", "imag") and not is_deleted and _is_complex_array(value):
            self.call(operator.setitem, (self.get_attribute(value, name), ..., new))
        elif kind is types.ModuleType:
            self.set_entry(self.heap.pin(vars(value)), name, new)
        elif _has_plain_attributes(setter.__objclass__) and not (
            issubclass(kind, np.ndarray) or stands_for_numpy(value)
        ):
            self.set_plainly(value, name, new)
        else:
            self.unknown(*((delattr, (value, name)) if is_deleted else (setattr, (value, name, new))))

    def set_plainly(self, value: Any, name: str, new: Any) -> None:
        """`object.__setattr__`."""
        found = self.lookup(kind := self._class_of(value), name)
        arguments = (value,) if new is MISSING else (value, new)
        if type(found) is property:
            if (function := found.fdel if new is MISSING else found.fset) is None:
                raise AttributeError(f"property {name!r} of {kind.__name__!r} object has no setter")
            self.call(self.heap.pin(function), arguments)
        elif type(found) in C_FIELDS:
            self._set_field(found, value, new)
        elif self._is_data_descriptor(found):
            self.call(self.special(found, "__delete__" if new is MISSING else "__set__"), arguments)
        elif not kind.__dictoffset__:
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        else:
            namespace = self.heap.get(attribute, value, "__dict__")
            if new is MISSING and self.heap.get(entry, namespace, name) is MISSING:
                raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
            self.set_entry(namespace, name, new)

    def _set_field(self, field: Any, value: Any, new: Any) -> None:
        name, is_slot = (
            field.__name__,
            type(field) is types.MemberDescriptorType and "__slots__" in vars(field.__objclass__),
        )
        arguments = (value, name) if new is MISSING else (value, name, new)
        change = object.__delattr__ if new is MISSING else object.__setattr__
        if isinstance(value, Wrapper) and origin_of_class(field.__objclass__) is Origin.ENGINE:
            change(*self.prepare(arguments, lift=True, for_engine=True))
        elif not self.heap.is_shared(value) and type(value) not in ATOMS:
            change(*(arguments if is_slot else map(self.fix, arguments)))
        elif is_slot and new is not MISSING:
            self.heap.set(attribute, value, name, Effect(change, arguments))
        else:
            self.unknown(change, arguments)

    def set_entry(self, mapping: dict, key: Any, new: Any, base: Any = dict) -> None:
        """With MISSING, delete a key that is there."""
        if new is MISSING:
            self.heap.change(Effect(base.pop, (mapping, key, None)))
        else:
            self.heap.set(entry, mapping, key, Effect(base.__setitem__, (mapping, key, new)))

    def held_by_variable(self, value: Any) -> Any:
        """A Variable keeps the very array that it is given, so a private one must be ready for traced values."""
        if is_plain_array(value := self.heap.current(value)) and not self.heap.is_shared(value):
            return self.heap.promote(value, running_trace().lift(np.False_))
        return value


_TUPLE_GETTER = type(functools._CacheInfo.hits)


def _method(function: Any, instance: Any) -> Any:
    return functools.partial(function, None) if instance is None else types.MethodType(function, instance)


def _is_engines(getter: Any) -> bool:
    return (origin_of_class(getter) if isinstance(getter, type) else origin_of_function(getter)) is Origin.ENGINE


def _is_frozen(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(_is_frozen, value))
    if kind is types.FunctionType:
        return value.__closure__ is None or origin_of_function(value) is Origin.ENGINE
    return kind in _NEVER_CHANGE or issubclass(kind, (type, types.ModuleType, types.BuiltinFunctionType, np.dtype))


def _is_complex_array(value: Any) -> bool:
    is_array = type(value) is np.ndarray or (stands_for_numpy(value) and not value.is_scalar)
    return is_array and value.dtype.kind == "c"


@functools.lru_cache(maxsize=512)
def _has_plain_attributes(kind: type) -> bool:
    return _slot_of(kind, _GET_ATTRIBUTE_SLOT) == _slot_of(object, _GET_ATTRIBUTE_SLOT)


class _Namespaces(dict[type, tuple[Any, Origin]]):
    """Each class's own dict, which `vars` shows only through a proxy. One that cannot change counts as the engine's."""

    def __missing__(self, kind: type) -> tuple[Any, Origin]:
        origin = Origin.ENGINE if kind.__flags__ & IMMUTABLE_TYPE else origin_of_class(kind)
        found = gc.get_referents(vars(kind))[0], origin
        if origin is not Origin.USER:  # Users' classes come and go.
            self[kind] = found
        return found


_namespaces = _Namespaces()

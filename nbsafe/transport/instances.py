"""Copy an instance without running code of its class that was not written for pickling.

pickle rebuilds a subclass of a builtin through the subclass's own `__new__`, `__init__`, `append` and `__setitem__`,
with the arguments that the builtin would take. So `Size(224, 224)` arrives as `Size((224, 224))`, and a constructor
that makes a file runs again. Here such an instance is made and filled by its builtin base. A class that has its own
`__reduce__` or `__getnewargs__` is pickled as it says.
"""

from __future__ import annotations

import collections
import copyreg
import sys
from typing import Any

from nbsafe.base import introspect, origins
from nbsafe.base.introspect import class_attribute, class_dict, home_of, instance_dict, is_function, package_of
from nbsafe.base.reductions import Reduction
from nbsafe.transport.objects import has_hidden_state, overrides

_MAKING_HOOKS = ("__reduce_ex__", "__reduce__", "__getnewargs__", "__getnewargs_ex__")
_FIXED = (tuple, frozenset, str, bytes, int, float, complex)
# Subclasses come before their bases.
_FILLED = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque)
_NEW = vars(copyreg)["__newobj__"]


def is_ordinary(cls: type) -> bool:
    """Whether pickle is right about a class's instances as they are, so that none needs a closer look."""
    # A named tuple's `__new__` is generated, and takes just what pickle gives it.
    makers = introspect.functions_in(class_attribute(cls, "__new__"))
    has_own_maker = any(not _home_of(maker).startswith("namedtuple_") for maker in makers)
    if has_own_maker or issubclass(cls, (dict, list)) or has_hidden_state(cls):
        return False
    if introspect.slot_fields(cls) and overrides(cls, "__setattr__"):
        return False
    return not overrides(cls, "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getattr__")


def reduce(obj: Any, protocol: int) -> Any:
    """Return an instance's reduction, or the name under which it pickles."""
    cls, hooks = type(obj), overrides(type(obj), *_MAKING_HOOKS)
    is_a_subclass = not introspect.is_compiled(cls) and not _is_standard(introspect.module_name(cls))
    base: Any = next((base for base in (*_FIXED, *_FILLED) if issubclass(cls, base)), None)
    if is_a_subclass and base and all(_is_standard(_home_of(hook)) for hook in hooks):
        return _through_builtin(obj, base)
    if cls is collections.defaultdict:  # Its factory may be its own `__len__`, so that comes once the dict exists.
        return cls, (), (None, {"default_factory": obj.default_factory}), None, iter(obj.items())
    reduced = obj.__reduce_ex__(protocol)
    if type(reduced) is not tuple:
        return reduced
    parts: list[Any] = [*reduced, None, None, None, None]
    make, arguments, state, items, pairs, setter = parts[:6]
    if origins.is_users_code(cls) and not any(map(origins.is_users_code, hooks)):
        new, initialize = _inherited(cls, "__new__"), _inherited(cls, "__init__")
        if make is _NEW and arguments[0] is cls:
            make, arguments = _new, (new, *arguments)
        elif make is cls:
            make, arguments = _construct, (new, initialize, cls, *arguments)
            if all(_is_standard(_home_of(hook)) for hook in hooks):
                state, setter = _state_of(obj), _restore
    # pickle asks the empty instance for `__setstate__`, which a `__getattr__` that forwards answers for ever.
    if setter is None and not overrides(cls, "__setstate__") and overrides(cls, "__getattr__", "__setattr__"):
        setter = _set_state
    return make, arguments, state, items, pairs, setter


def reduce_global(obj: object) -> Reduction | None:
    """Reduce a global of a copied module to its attributes, if its own `__reduce__` is the user's.

    Such a method was written for a process that imports the module, and often only looks the global up there.
    """
    cls = type(obj)
    is_plain = [base for base in introspect.mro(cls) if introspect.is_compiled(base)] == [object]
    if is_plain and any(map(origins.is_users_code, overrides(cls, "__reduce_ex__", "__reduce__"))):
        return object.__new__, (cls,), _own_state(obj), None, None, _set_state
    return None


def _is_standard(module: str) -> bool:
    return package_of(module) in sys.stdlib_module_names


def _home_of(method: object) -> str:
    if is_function(method):
        return home_of(method)
    return introspect.module_name(getattr(method, "__objclass__", method))


def _own_state(obj: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an instance's attributes, and the slots that the standard library did not give it."""
    fields = introspect.slot_fields(type(obj))
    own = {name for name, field in fields if not _is_standard(introspect.module_name(field.__objclass__))}
    return instance_dict(obj), {name: value for name, value in introspect.slots(obj) if name in own}


def _through_builtin(obj: Any, base: Any) -> Reduction:
    cls, contents = type(obj), None
    if base in _FIXED:
        arguments = (list(frozenset.__iter__(obj)),) if base is frozenset else base.__getnewargs__(obj)
    elif issubclass(base, dict):
        contents = list(base.items(obj))
        arguments = (vars(base)["default_factory"].__get__(obj),) if base is collections.defaultdict else ()
    else:
        contents = list(base.__iter__(obj))
        arguments = ((), obj.maxlen) if base is collections.deque else ()
    # A dict may be its own attributes, after `self.__dict__ = self`.
    is_own_dict = issubclass(base, dict) and cls.__dictoffset__ and object.__getattribute__(obj, "__dict__") is obj
    state = None if is_own_dict and not _state_hooks(cls) else _state_of(obj)
    return _make_builtin, (cls, base, arguments), (base, contents, state, is_own_dict), None, None, _fill_builtin


def _make_builtin(cls: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    if base in _FIXED:
        return base.__new__(cls, *arguments)
    base.__init__(obj := base.__new__(cls), *arguments)
    return obj


def _fill_builtin(obj: Any, parts: tuple[Any, Any, Any, bool]) -> None:
    base, contents, state, is_own_dict = parts
    if issubclass(base, dict):
        for key, value in contents:
            base.__setitem__(obj, key, value)
    elif contents:
        (set.update if base is set else base.extend)(obj, contents)
    if is_own_dict:
        object.__setattr__(obj, "__dict__", obj)
    _restore(obj, state)


def _state_hooks(cls: type, *names: str) -> list[Any]:
    hooks = overrides(cls, *(names or ("__getstate__", "__setstate__")))
    return [hook for hook in hooks if not _is_standard(_home_of(hook))]


def _state_of(obj: Any) -> Any:
    return obj.__getstate__() if _state_hooks(type(obj)) else _own_state(obj)


def _restore(obj: Any, state: Any) -> None:
    if state is not None and _state_hooks(type(obj), "__setstate__"):
        obj.__setstate__(state)
    elif state is not None:
        _set_state(obj, state)


def _inherited(cls: type, name: str) -> type:
    """Return the nearest base that has a method of this name, and that the user did not write."""
    return next(base for base in introspect.mro(cls) if name in class_dict(base) and not origins.is_users_code(base))


def _new(maker: Any, cls: type, *arguments: Any) -> Any:
    return maker.__new__(cls) if maker is object else maker.__new__(cls, *arguments)


def _construct(maker: type, initializer: Any, cls: type, *arguments: Any) -> Any:
    obj = _new(maker, cls, *arguments)
    if initializer is not object:
        initializer.__init__(obj, *arguments)
    return obj


def _set_state(obj: object, state: Any) -> None:
    """Set attributes and slots as pickle does, but without asking the object."""
    attributes, slots = state if type(state) is tuple else (state, {})
    instance_dict(obj).update(attributes or {})
    fields = dict(reversed(introspect.slot_fields(type(obj))))
    for name, value in (slots or {}).items():
        if name in fields:
            fields[name].__set__(obj, value)
        else:
            setattr(obj, name, value)

"""Objects that pickle refuses or gets wrong, but that a forked worker would simply have."""

from __future__ import annotations

import collections.abc
import copyreg
import functools
import importlib
import io
import marshal
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from nbsafe import introspect, modules, origins, receiver
from nbsafe.graph import kinds
from nbsafe.introspect import MISSING, class_attribute, instance_dict
from nbsafe.reductions import Call, Reduction, set_attributes
from nbsafe.transport import definitions, type_hints


def sentinels(cls: type) -> dict[int, tuple[str, str]]:
    """The instances of a class that hold nothing and are a module's globals: only their identity matters."""
    if cls is object:
        homes = [name for name in list(sys.modules) if origins.is_own_module(name)]
    elif origins.is_notebook_code(cls) or introspect.type_field(cls, "__basicsize__") > _Empty.__basicsize__:
        return {}
    else:
        homes = [introspect.module_name(cls)] if introspect.mro(cls)[1:] == (object,) else []
    return {
        id(value): (home, name)
        for home in homes
        for name, value in list(instance_dict(modules.loaded(home)).items())
        if type(value) is cls and not instance_dict(value) and not any(introspect.slots(value))
    }


class _Empty:
    pass


def with_safe_state(obj: object, reduced: Any) -> Any:
    """For two common classes whose attributes pickle restores wrongly.

    A wrapper whose `__getattr__` forwards to an attribute recurses for ever when pickle asks the still empty
    instance for `__setstate__`. A dict with `self.__dict__ = self` comes back as two dicts.
    """
    cls = type(obj)
    if len(reduced) < 3 or len(reduced) > 5 or not isinstance(reduced[2], dict):
        return reduced
    if class_attribute(cls, "__setstate__") is not MISSING:
        return reduced
    items = (*reduced[3:], None, None)[:2]
    if isinstance(obj, dict) and getattr(obj, "__dict__", None) is obj:
        return *reduced[:2], True, *items, _be_own_attributes
    return reduced if class_attribute(cls, "__getattr__") is MISSING else (*reduced[:3], *items, set_attributes)


def without_own_new(obj: object, reduced: Any) -> Any:
    """A cell's `__new__` did its work in the kernel. A singleton's would look for the instance that is being loaded."""
    cls = type(obj)
    if reduced[0] is not vars(copyreg)["__newobj__"] or len(reduced[1]) > 1 or not origins.is_notebook_code(cls):
        return reduced
    makers = [base for base in introspect.mro(cls)[:-1] if "__new__" in introspect.class_dict(base)]
    return (_make_bare, (cls,), *reduced[2:]) if makers and all(map(origins.is_notebook_code, makers)) else reduced


def _make_bare(cls: type) -> object:
    return object.__new__(cls)


def _be_own_attributes(obj: object, _: object) -> None:
    object.__setattr__(obj, "__dict__", obj)


def _reduce_weak_reference(reference: weakref.ref[Any]) -> Reduction:
    return _make_weak_reference, (type(reference), reference())


def _make_weak_reference(cls: Any, target: object) -> object:
    if target is None:
        return weakref.ref(_Empty())
    receiver.current.kept_alive.append(target)
    return cls(target)


def _reduce_weak_proxy(proxy: Any) -> Reduction:
    try:
        # A proxy shows its target only as the owner of a method.
        return _make_weak_reference, (weakref.proxy, proxy.__sizeof__.__self__)
    except ReferenceError:
        return _make_dead_proxy, ()


def _make_dead_proxy() -> object:
    return weakref.proxy(_Empty())


def _reduce_weak_mapping(mapping: Any) -> Reduction:
    return _make_weak_mapping, (type(mapping),), list(mapping.items()), None, None, _fill_weak_mapping


def _make_weak_mapping(cls: Any) -> object:
    return cls()


def _fill_weak_mapping(mapping: Any, items: list[tuple[object, object]]) -> None:
    receiver.current.kept_alive.append(items)
    mapping.update(items)


def _reduce_thread_local(local: threading.local) -> Reduction:
    return _make_thread_local, (type(local),), dict(vars(local))


def _make_thread_local(cls: Any) -> object:
    return threading.local.__new__(cls)


def _reduce_numba_function(function: Any) -> Reduction:
    """numba's own pickle has a separate copy of the globals, and a reused worker would keep its first version."""
    state = function._reduce_states()
    return _make_numba_function, (
        type(function),
        function.py_func,
        state["locals"],
        state["targetoptions"],
        state["sigs"],
    )


def _make_numba_function(
    cls: Any, source: object, local_types: object, options: object, signatures: list[Any]
) -> object:
    function = cls(source, local_types, options)
    receiver.current.afterwards += [functools.partial(function.compile, signature) for signature in signatures]
    if signatures:
        receiver.current.afterwards.append(function.disable_compile)
    return function


def _reduce_script(script: Any) -> Reduction:
    saved = io.BytesIO()
    sys.modules["torch"].jit.save(script, saved)
    return _load_script, (saved.getvalue(),)


def _load_script(saved: bytes) -> object:
    import torch

    return torch.jit.load(io.BytesIO(saved))


def _reduce_torch_generator(generator: Any) -> Reduction:
    return _make_torch_generator, (str(generator.device), generator.get_state().numpy().tobytes())


def _make_torch_generator(device: str, state: bytes) -> object:
    import torch

    return torch.Generator(device).set_state(torch.tensor(list(state), dtype=torch.uint8))


def _itself(value: object) -> object:
    return value


def _reduce_molecule(molecule: Any) -> Reduction:
    """RDKit's own pickle leaves out every property, and rounds coordinates, unless a global switch says otherwise."""
    options = sys.modules["rdkit.Chem.rdchem"].PropertyPickleOptions
    content = molecule.ToBinary(options.AllProps | options.CoordsAsDouble)
    return _make_molecule, (type(molecule), content), instance_dict(molecule) or None, None, None, set_attributes


def _make_molecule(cls: Any, content: bytes) -> object:
    return cls(importlib.import_module("rdkit.Chem").Mol(content))


def reduce_single_dispatch(function: Any) -> Reduction:
    """The dispatcher's closure holds a cache and a token that are only right in this process."""
    return functools.singledispatch, (function.__wrapped__,), dict(function.registry), None, None, _register_all


def _register_all(function: Any, registry: dict[type, Any]) -> None:
    for cls, implementation in registry.items():
        function.register(cls, implementation)


def is_single_dispatch(function: types.FunctionType) -> bool:
    return function.__code__.co_qualname == "singledispatch.<locals>.wrapper" and "registry" in vars(function)


def _reduce_lazy_import(lazy: Any) -> Reduction:
    """A worker may need the module, so the import is made here too, where what it needs can be followed."""
    try:
        return _itself, (lazy.resolve(),)
    except ImportError:
        # It stays lazy, and so fails only if the code does reach it.
        return _make_lazy_import, (repr(lazy).split("'")[1],)


def _make_lazy_import(name: str) -> object:
    scope: dict[str, object] = {"__name__": "__main__"}
    exec(f"lazy import {name} as module", scope)
    return dict(scope.items())["module"]


# By the module and name of a class or of one of its bases, so that no library has to be imported.
_REDUCERS: dict[tuple[str, str], Callable[[Any], Reduction | str]] = {
    # cloudpickle drops the file name, and with it the source in tracebacks.
    ("builtins", "code"): lambda code: (marshal.loads, (marshal.dumps(code),)),
    ("builtins", "cell"): definitions.reduce_cell,
    ("builtins", "property"): lambda p: (type(p), (p.fget, p.fset, p.fdel, p.__doc__), instance_dict(p) or None),
    ("builtins", "memoryview"): lambda view: (_make_view, (view.tobytes(), view.format, view.shape)),
    ("builtins", "mappingproxy"): lambda proxy: (_make_mapping_proxy, (dict(proxy),)),
    ("builtins", "weakref"): _reduce_weak_reference,
    ("weakref", "ReferenceType"): _reduce_weak_reference,
    ("weakref", "ProxyType"): _reduce_weak_proxy,
    ("weakref", "CallableProxyType"): _reduce_weak_proxy,
    ("weakref", "WeakKeyDictionary"): _reduce_weak_mapping,
    ("weakref", "WeakValueDictionary"): _reduce_weak_mapping,
    ("_thread", "_local"): _reduce_thread_local,
    ("annotationlib", "ForwardRef"): type_hints.reduce_forward_reference,
    ("typing", "ForwardRef"): type_hints.reduce_forward_reference,
    ("typing", "TypeAliasType"): type_hints.reduce_alias,
    **dict.fromkeys(
        [("typing", name) for name in ("TypeVar", "ParamSpec", "TypeVarTuple")], type_hints.reduce_parameter
    ),
    ("builtins", "lazy_import"): _reduce_lazy_import,
    ("rdkit.Chem.rdchem", "Mol"): _reduce_molecule,
    ("_struct", "Struct"): lambda packer: (type(packer), (packer.format,)),
    ("random", "SystemRandom"): lambda source: (type(source), ()),
    ("numba.core.dispatcher", "Dispatcher"): _reduce_numba_function,
    ("torch.jit", "ScriptFunction"): _reduce_script,
    ("torch.jit._script", "ScriptModule"): _reduce_script,
    ("torch._C", "Generator"): _reduce_torch_generator,
}


def _make_view(content: bytes, item_format: Any, shape: Any) -> memoryview:
    return memoryview(content).cast(item_format, shape) if content else memoryview(content)


def _make_mapping_proxy(mapping: collections.abc.Mapping[Any, Any]) -> object:
    return types.MappingProxyType(mapping)


def reducer_for(cls: type) -> Callable[[Any], Reduction | str] | None:
    return next((_REDUCERS[name] for name in kinds.lineage(cls) if name in _REDUCERS), None)


def is_shared_ctype(obj: object) -> bool:
    return introspect.short_name(instance_dict(obj).get("_wrapper")) == "BufferWrapper"


class Absent:
    """Stands in a worker for a global that could not cross, and that no code seemed to need there."""

    def __init__(self, name: str, advice: str = "Create it in the worker, or do not use it there.") -> None:
        vars(self).update(_name=name, _advice=advice)

    def _refuse(self, *args: object, **options: object) -> Any:
        raise NameError(
            f"{self._name} exists only in the notebook's own process, since it holds something that cannot "
            f"cross to a worker. {self._advice}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __setitem__ = __iter__ = __next__ = __len__ = __bool__ = __str__ = __setattr__ = _refuse
    __enter__ = __exit__ = __eq__ = __format__ = _refuse
    __hash__ = object.__hash__


def in_place_of_ipython(obj: object) -> Call | None:
    """A worker never imports IPython. What a dataset would display there is printed."""
    if origins.is_ipythons_open(obj):
        return Call(_worker_side, "open")
    is_module = introspect.is_a(obj, types.ModuleType)
    name = str(instance_dict(obj).get("__name__")) if is_module else introspect.module_name(obj)
    if name.partition(".")[0] not in ("IPython", "ipykernel"):
        return None
    if type(obj) is types.FunctionType and obj.__name__ in ("display", "get_ipython"):
        return Call(_worker_side, obj.__name__)
    return Call(Absent, name if is_module else f"IPython's {introspect.short_name(obj)}")


def _worker_side(name: str) -> object:
    return {"display": print, "get_ipython": type(None), "open": open}[name]

"""Objects that pickle refuses or gets wrong, but that a forked worker would simply have."""

from __future__ import annotations

import functools
import io
import marshal
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.introspect import class_attribute, instance_dict
from nbsafe.base.reductions import Call, Reduction, blank, set_attributes
from nbsafe.graph import kinds
from nbsafe.transport import definitions, type_hints

# With one of these, a class has a say in what its pickle holds.
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")


class _Empty:
    """Something to refer to weakly, which is gone at once."""


def overrides(cls: type, *names: str) -> list[Any]:
    """Return those of these methods that a class has, and not from `object`."""
    return [found for name in names if (found := class_attribute(cls, name)) is not class_attribute(object, name)]


def has_users_pickling(cls: type) -> bool:
    return any(map(origins.is_users_code, overrides(cls, *_HOOKS, "__getattribute__")))


def has_hidden_state(cls: type) -> bool:
    """Make the test that `object.__reduce_ex__` makes: an instance has C fields and no way to save them."""
    if issubclass(cls, (list, dict, type, types.BuiltinFunctionType)) or overrides(cls, *_HOOKS):
        return False
    if any(known is cls for known in cloudpickle.Pickler.dispatch_table):
        return False
    pointers = len(introspect.slot_fields(cls))
    pointers += sum(introspect.type_field(cls, name) > 0 for name in ("__dictoffset__", "__weakrefoffset__"))
    return bool(introspect.type_field(cls, "__basicsize__") > object.__basicsize__ + pointers * struct.calcsize("P"))


def _reduce_weak_reference(reference: weakref.ref[Any]) -> Reduction:
    return _make_weak, (type(reference), reference())


def _reduce_weak_proxy(proxy: Any) -> Reduction:
    try:
        # A proxy shows its target only as the owner of a method.
        return _make_weak, (weakref.proxy, proxy.__sizeof__.__self__)
    except ReferenceError:
        return _make_weak, (weakref.proxy, None)


def _make_weak(make: Any, target: object) -> object:
    if target is None:
        return weakref.proxy(_Empty()) if make is weakref.proxy else weakref.ref(_Empty())
    return make(kept_alive(target))


def kept_alive(value: object) -> object:
    receiver.current.kept_alive.append(value)
    return value


def _reduce_weak_mapping(mapping: Any) -> Reduction:
    return type(mapping), (), Call(kept_alive, list(mapping.items())), None, None, type(mapping).update


def _reduce_numba_function(function: Any) -> Reduction:
    """Have it compiled again. numba's own pickle has a copy of the globals, of which a worker would keep the first."""
    state = function._reduce_states()
    made = Call(type(function), function.py_func, state["locals"], state["targetoptions"])
    return _compiled_later, (made, state["sigs"])


def _compiled_later(function: Any, signatures: list[Any]) -> object:
    receiver.current.afterwards += [functools.partial(function.compile, signature) for signature in signatures]
    if signatures:
        receiver.current.afterwards.append(function.disable_compile)
    return function


def _reduce_script(script: Any) -> Reduction:
    saved = io.BytesIO()
    sys.modules["torch"].jit.save(script, saved)
    return sys.modules["torch"].jit.load, (Call(io.BytesIO, saved.getvalue()),)


def _reduce_torch_generator(generator: Any) -> Reduction:
    torch = sys.modules["torch"]
    state = Call(functools.partial(torch.tensor, dtype=torch.uint8), generator.get_state().tolist())
    return torch.Generator, (str(generator.device),), state, None, None, torch.Generator.set_state


def _reduce_molecule(molecule: Any) -> Reduction:
    """Keep a molecule's properties and exact coordinates, which RDKit's pickle does only with a global switch."""
    chemistry = sys.modules["rdkit.Chem.rdchem"]
    options = chemistry.PropertyPickleOptions
    plain = Call(chemistry.Mol, molecule.ToBinary(options.AllProps | options.CoordsAsDouble))
    return type(molecule), (plain,), instance_dict(molecule) or None, None, None, set_attributes


def reduce_single_dispatch(function: Any) -> Reduction:
    """Have it made again, since its closure holds a cache and a token that are only right in this process."""
    return functools.singledispatch, (function.__wrapped__,), dict(function.registry), None, None, _register_all


def _register_all(function: Any, registry: dict[type, Any]) -> None:
    for cls, implementation in registry.items():
        function.register(cls, implementation)


def is_single_dispatch(function: types.FunctionType) -> bool:
    return function.__code__.co_qualname == "singledispatch.<locals>.wrapper" and "registry" in vars(function)


def _reduce_lazy_import(lazy: Any) -> Reduction:
    """Make the import here too, since a worker may need the module, and only here can its needs be followed."""
    try:
        return kept_alive, (lazy.resolve(),)
    except ImportError:
        # It stays lazy, and so fails only if the code does reach it.
        return _make_lazy_import, (repr(lazy).split("'")[1],)


def _make_lazy_import(name: str) -> object:
    scope: dict[str, object] = {"__name__": "__main__"}
    exec(f"lazy import {name} as module", scope)
    return dict(scope.items())["module"]


# By the module and name of a class or of one of its bases, so that no library has to be imported.
_REDUCERS: dict[str, Callable[[Any], Reduction]] = {
    # cloudpickle drops the file name, and with it the source in tracebacks.
    "builtins.code": lambda code: (marshal.loads, (marshal.dumps(code),)),
    "builtins.cell": definitions.reduce_cell,
    "builtins.property": lambda p: (type(p), (p.fget, p.fset, p.fdel, p.__doc__), instance_dict(p) or None),
    "builtins.memoryview": lambda view: (_make_view, (view.tobytes(), view.format, view.shape)),
    "builtins.mappingproxy": lambda proxy: (types.MappingProxyType, (dict(proxy),)),
    "weakref.ReferenceType": _reduce_weak_reference,
    "weakref.ProxyType": _reduce_weak_proxy,
    "weakref.CallableProxyType": _reduce_weak_proxy,
    "weakref.WeakKeyDictionary": _reduce_weak_mapping,
    "weakref.WeakValueDictionary": _reduce_weak_mapping,
    "_thread._local": lambda local: (threading.local.__new__, (type(local),), dict(vars(local))),
    "annotationlib.ForwardRef": type_hints.reduce_forward_reference,
    "typing.ForwardRef": type_hints.reduce_forward_reference,
    "builtins.lazy_import": _reduce_lazy_import,
    "rdkit.Chem.rdchem.Mol": _reduce_molecule,
    # It keeps the compiled wrappers of its function, and makes them again when it lacks them.
    "numpy.vectorize": lambda made: (blank, (type(made),), vars(made) | {"_ufunc": {}}),
    "_struct.Struct": lambda packer: (type(packer), (packer.format,)),
    "random.SystemRandom": lambda source: (type(source), ()),
    "numba.core.dispatcher.Dispatcher": _reduce_numba_function,
    "torch.jit.ScriptFunction": _reduce_script,
    "torch.jit._script.ScriptModule": _reduce_script,
    "torch._C.Generator": _reduce_torch_generator,
    # A DataLoader puts a DataPipe into this, which would pickle it apart, and so name a cell's code.
    "torch.utils.data.datapipes.datapipe._DataPipeSerializationWrapper": lambda box: (type(box), (box._datapipe,)),
}


def _make_view(content: bytes, item_format: Any, shape: Any) -> memoryview:
    return memoryview(content).cast(item_format, shape) if content else memoryview(content)


def reducer_for(cls: type) -> Callable[[Any], Reduction] | None:
    return kinds.look_up(cls, _REDUCERS)

"""What a worker gets in place of things that exist only in the kernel, such as IPython's and the debugger's."""

from __future__ import annotations

import builtins
import functools
import operator
import pkgutil
import types
from typing import Any

import lazy_object_proxy

from nbsafe.base import displaying, introspect, origins
from nbsafe.base.introspect import is_function, is_module, name_of_module, package_of
from nbsafe.base.reductions import Reduction
from nbsafe.state import scope
from nbsafe.transport import references

IN_PLACE_OF_IPYTHON = {"display": displaying.display, "get_ipython": type(None)}


class Absent:
    """Stands in a worker for a global that could not cross, and that no code seemed to need there."""

    def __init__(self, name: str, advice: str = "Create it in the worker, or do not use it there.") -> None:
        vars(self).update(_name=name, _advice=advice)

    def _refuse(self, *args: object, **options: object) -> Any:
        raise NameError(
            f"{self._name} exists only in the notebook's own process, since it holds something that cannot "
            f"be sent to a worker. {self._advice}"
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __setitem__ = __iter__ = __next__ = __len__ = __bool__ = __str__ = __setattr__ = _refuse
    __enter__ = __exit__ = __eq__ = __format__ = _refuse
    __hash__ = object.__hash__


def for_a_prompt(obj: Any) -> Reduction | None:
    """Stand in for `input` or `getpass`, which in a notebook are methods of the kernel. A module may have kept one."""
    if type(obj) is not types.MethodType or introspect.package_name(obj.__func__) != "ipykernel":
        return None
    home = {"raw_input": ("builtins", "input"), "getpass": ("getpass", "getpass")}.get(obj.__name__)
    return (references.original, home) if home else None


def for_code(obj: Any) -> Reduction | None:
    """Stand in for a definition or module of IPython's or the debugger's.

    A worker imports IPython only if its code uses that.
    """
    if origins.is_ipythons_open(obj):
        return references.original, ("builtins", "open")
    home = name_of_module(obj) if is_module(obj) else introspect.module_name(obj)
    if package_of(home) not in ("IPython", "ipykernel"):
        return _for_a_builtin(obj) if is_function(obj) and scope.is_the_kernels(obj) else None
    if is_function(obj) and obj.__name__ in IN_PLACE_OF_IPYTHON:
        return operator.getitem, (IN_PLACE_OF_IPYTHON, obj.__name__)
    if is_function(obj) and obj.__name__ == "set_trace":
        return pkgutil.resolve_name, ("pdb:set_trace",)
    name = home if is_module(obj) else f"{home}:{introspect.qualified_name(obj)}"
    return lazy_object_proxy.Proxy, (functools.partial(pkgutil.resolve_name, name),)


def _for_a_builtin(function: object) -> Reduction | None:
    """The debugger puts its functions among the builtins, where a module may have found and kept one."""
    return next(((_builtin, (name,)) for name, held in vars(builtins).items() if held is function), None)


def _builtin(name: str) -> object:
    return vars(builtins).get(name, Absent(name))

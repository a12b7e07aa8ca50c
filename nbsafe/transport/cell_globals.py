"""Which globals go along with the functions that are sent by value, and in which order.

A global may be an instance of the very class that is still being filled. So the globals of cells and scripts wait
until the outermost definition is whole. Those of generated code, such as a named tuple's, go with their function.
"""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from nbsafe.base import introspect, origins, receiver
from nbsafe.base.introspect import code_names, is_a, is_module, package_of
from nbsafe.base.origins import notebook
from nbsafe.base.reductions import Call, Dispensable, Later
from nbsafe.graph import edges, kinds
from nbsafe.transport import definitions, reach, shared_values, stand_ins, type_hints

if TYPE_CHECKING:
    from nbsafe.transport.pickler import Options

Scope = dict[str, Any]

_IDENTIFIER = re.compile(r"[^\W\d]\w*")
# As in pandas' `frame.query("size > @LIMIT")`.
_QUERIED = re.compile(r"@(\w+)")
_IPYTHONS_OWN = re.compile(r"_[_\dio]*h?|__.*|In|Out|exit|quit|get_ipython")
_LOOKS_UP_BY_NAME = frozenset({"globals", "exec", "__main__"})
UNPICKLES = frozenset({"pickle", "joblib", "dill", "allow_pickle", "weights_only", "read_pickle", "shelve"})
# Importing these for the sake of a name that may never be looked up would cost each worker seconds.
_SLOW_TO_IMPORT = ("matplotlib", "seaborn", "plotly", "wandb", "tensorflow")
_LIGHT = frozenset({*sys.stdlib_module_names, "torch", "pydantic"})


class CellGlobals:
    """The globals of one pickle. Each is sent once, as a call that sets it in the receiver's namespace."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._namespaces: dict[int, Call] = {id(notebook.namespace): Call(_notebook_namespace)}
        # By the scope's id and the name.
        self._wanted: set[tuple[int, str]] = set()
        self._waiting: list[tuple[Scope, str]] = []
        # No count: pickle asks twice for a function that its own closure leads to, and finishes only one answer.
        self._open_definitions: set[int] = set()

    def namespace_for(self, scope: Scope) -> Call:
        """Return what loads as the receiver's counterpart of these globals."""
        if id(scope) not in self._namespaces:
            key = id(scope) if self._options.with_stamps else None
            is_main = self._options.with_globals and scope is vars(sys.modules["__main__"])
            self._namespaces[id(scope)] = Call(_other_namespace, key, scope.get("__name__", "__main__"), is_main)
        return self._namespaces[id(scope)]

    def add_function(self, function: types.FunctionType) -> list[object]:
        """Note the globals that a function may read, and return those to send right away."""
        scope, names = function.__globals__, code_names(function.__code__)
        used = self._new(scope, (*names.global_reads, *names.global_writes))
        has_no_module = kinds.is_from_a_script(function) or origins.is_replaced_module(introspect.home_of(function))
        if scope is not notebook.namespace and not has_no_module:
            return [self._send(scope, name).content for name in used]
        used += self._new(scope, _QUERIED.findall(" ".join(sorted(names.words))))
        if names.words & _LOOKS_UP_BY_NAME or "eval" in names.global_reads or {"modules", "__name__"} <= names.words:
            used += self._new(scope, _names_in_reach(scope))
        elif names.words & UNPICKLES:
            # Files name such a class as `__main__.Record`.
            used += self._new(scope, [name for name, value in list(scope.items()) if _is_a_light_class(value)])
        # These cannot lead back to a class, and the `__setstate__` of a class attribute may need them.
        early = [name for name in used if introspect.is_scalar(scope[name]) or is_module(scope[name])]
        self._waiting += [(scope, name) for name in used if name not in early]
        return [self._send(scope, name) for name in early]

    def add_class(self, cls: type) -> None:
        """Note a cell's class under its own name, and the types that its annotations give as strings."""
        scope = notebook.namespace
        hints = type_hints.annotations_of(cls)
        texts = [hint for hint in hints.values() if type(hint) is str]
        names = [name for name in _IDENTIFIER.findall(" ".join(texts)) if _is_a_type(scope.get(name))]
        if scope.get(own := introspect.type_field(cls, "__name__")) is cls:
            names.append(own)
        self._waiting += [(scope, name) for name in self._new(scope, names)]

    def end_of(self, definition: object) -> Later:
        """Return what comes last in a definition's state. After the outermost one it sends what has waited."""
        self._open_definitions.add(id(definition))

        def send_waiting() -> list[object]:
            self._open_definitions.discard(id(definition))
            if self._open_definitions:
                return []
            waiting, self._waiting = sorted(self._waiting, key=_load_order), []
            return [self._send(*each) for each in waiting]

        return Later(send_waiting)

    def _new(self, scope: Scope, names: Iterable[str]) -> list[str]:
        if scope is notebook.namespace and not self._options.with_globals:
            return []
        new = [name for name in dict.fromkeys(names) if name in scope and (id(scope), name) not in self._wanted]
        self._wanted.update((id(scope), name) for name in new)
        return new

    def _send(self, scope: Scope, name: str) -> Dispensable:
        value, stamp = scope[name], None
        if name in self._options.absent_globals and scope.get("__name__", "__main__") == "__main__":
            value = Call(stand_ins.Absent, name)
        elif not self._options.has_segment and shared_values.passes_only_at_a_start(value):
            # With no stamp, this replaces nothing that the worker has from its start or from its initializer.
            advice = "Make it before the pool, and set it in the pool's initializer, from initargs."
            value = Call(stand_ins.Absent, name, advice)
        elif self._options.with_stamps:
            stamp = reach.stamp(value)
        return Dispensable(name, Call(definitions.set_global, name, value, stamp, self.namespace_for(scope)))


def _notebook_namespace() -> Scope:
    return notebook.namespace


def _other_namespace(key: int | None, name: str, is_main: bool) -> Scope:
    """Make the globals of a script or of generated code. A pool's tasks share those that have one `key`."""
    module = types.ModuleType(name)
    if key is not None:
        module = receiver.current.namespaces.setdefault(key, module)
    if is_main:
        sys.modules["__main__"] = module
    return vars(module)


def _is_a_type(value: object) -> bool:
    return is_a(value, (type, types.ModuleType)) or introspect.package_name(value) == "typing"


def _load_order(place: tuple[Scope, str]) -> int:
    """Put code before data, since loading an instance may run the notebook's code."""
    value = place[0][place[1]]
    if introspect.is_definition(value):
        return 0
    return 2 if edges.holds(value, origins.is_notebook_code, 1) else 1


def _names_in_reach(scope: Scope) -> list[str]:
    """Return the names that code could compute. Editors add many that the notebook's text never mentions."""
    written = {node.id for cell in notebook.cells for node in ast.walk(cell.tree) if isinstance(node, ast.Name)}
    return [
        name
        for name, value in list(scope.items())
        if name in written or origins.is_notebook_code(value) or scope is not notebook.namespace
        if not _IPYTHONS_OWN.fullmatch(name)
        if not is_module(value) or package_of(value.__name__) not in _SLOW_TO_IMPORT
    ]


def _is_a_light_class(value: Any) -> bool:
    """Whether it is a class of the user's that loads without a heavy import."""
    if not is_a(value, type) or not origins.is_notebook_code(value):
        return False
    return all(origins.is_users_code(base) or introspect.package_name(base) in _LIGHT for base in introspect.mro(value))

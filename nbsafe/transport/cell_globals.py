"""Which of the notebook's globals go along with the code that is sent by value, and in which order."""

from __future__ import annotations

import ast
import re
import sys
import types
from collections.abc import Iterable

from nbsafe import introspect, origins
from nbsafe.graph import edges
from nbsafe.introspect import CodeNames, is_a
from nbsafe.origins import notebook
from nbsafe.reductions import Call
from nbsafe.transport import definitions, fingerprint, objects, shared_values, type_hints

_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_QUERIED = re.compile(r"@(\w+)")
_LOOKS_UP_BY_NAME = frozenset({"globals", "exec", "__main__"})
_UNPICKLES = frozenset({"pickle", "joblib", "dill", "allow_pickle", "weights_only", "read_pickle", "shelve"})


class CellGlobals:
    """The globals of one pickle. Each is sent once, as a call that sets it in the receiver's namespace."""

    def __init__(self, absent: set[str], *, is_on: bool, with_stamps: bool, is_a_message: bool) -> None:
        self._absent, self._is_on, self._with_stamps = absent, is_on, with_stamps
        self._is_a_message = is_a_message
        self._waiting: dict[str, None] = {}
        self.sent: set[str] = set()

    def add_function(self, names: CodeNames, used: dict[str, object]) -> list[Call]:
        """Returns those to send right away, with the function."""
        self._want(used)
        # As in pandas' `frame.query("size > @LIMIT")`.
        self._want(name for name in _QUERIED.findall(" ".join(sorted(names.words))) if name in notebook.namespace)
        if names.words & _LOOKS_UP_BY_NAME or "eval" in names.global_reads or {"modules", "__name__"} <= names.words:
            self._want(_names_in_reach())
        elif names.words & _UNPICKLES:
            self._want(_record_classes())
        # These cannot lead back to a class, and the `__setstate__` of a class attribute may need them.
        early = [name for name in used if introspect.is_scalar(used[name]) or is_a(used[name], types.ModuleType)]
        return [self._send(name) for name in early if name in self._waiting]

    def add_class(self, cls: type) -> None:
        """Its own name, and the types that its annotations give as strings."""
        entries = introspect.class_dict(cls)
        hints = type_hints.annotations_of(cls) if "__annotate_func__" in entries else entries.get("__annotations__", {})
        texts = [text for text in hints.values() if type(text) is str] if type(hints) is dict else []
        self._want(name for name in _IDENTIFIER.findall(" ".join(texts)) if _is_a_type(notebook.namespace.get(name)))
        self._want([cls.__name__] if notebook.namespace.get(cls.__name__) is cls else [])

    def send_waiting(self) -> tuple[Call, ...]:
        # Code goes before data, since loading an instance may run the notebook's code.
        names = sorted(self._waiting, key=lambda name: _load_order(notebook.namespace[name]))
        return tuple(self._send(name) for name in names)

    def _want(self, names: Iterable[str]) -> None:
        if self._is_on:
            self._waiting |= {name: None for name in names if name not in self.sent}

    def _send(self, name: str) -> Call:
        del self._waiting[name]
        self.sent.add(name)
        if name in self._absent:
            return Call(definitions.set_global, name, Call(objects.Absent, name), None)
        value = notebook.namespace[name]
        if self._is_a_message and shared_values.passes_only_at_a_start(value):
            # This replaces nothing that the worker has from its start, or from its initializer.
            advice = "Make it before the pool, and set it in the pool's initializer, from initargs."
            return Call(definitions.set_global, name, Call(objects.Absent, name, advice), None)
        return Call(definitions.set_global, name, value, fingerprint.stamp(value) if self._with_stamps else None)


def _is_a_type(value: object) -> bool:
    return is_a(value, (type, types.ModuleType)) or introspect.package_name(value) == "typing"


def _load_order(value: object) -> int:
    if introspect.is_definition(value):
        return 0
    return 2 if edges.holds(value, origins.is_notebook_code, 1) else 1


def _names_in_reach() -> list[str]:
    """For code that looks a global up by a computed name: every name that the notebook's text binds or reads."""
    written = {node.id for cell in notebook.cells for node in ast.walk(cell.tree) if isinstance(node, ast.Name)}
    return [
        name
        for name, value in list(notebook.namespace.items())
        if (name in written or origins.is_notebook_code(value))
        and not re.fullmatch(r"_[_\dio]*h?|__.*", name)
        and name not in ("In", "Out", "exit", "quit", "get_ipython")
        if not is_a(value, types.ModuleType) or not _is_slow_to_import(value)
    ]


def _is_slow_to_import(module: types.ModuleType) -> bool:
    """Importing these for the sake of a name that may never be looked up would cost each worker seconds."""
    return module.__name__.partition(".")[0] in ("matplotlib", "seaborn", "plotly", "wandb", "tensorflow")


def _record_classes() -> list[str]:
    """For code that unpickles files, which name the notebook's classes as `__main__.Record`."""

    def is_light(cls: type) -> bool:
        return all(
            origins.is_users_code(base)
            or introspect.package_name(base) in (*sys.stdlib_module_names, "torch", "pydantic")
            for base in introspect.mro(cls)
        )

    found = list(notebook.namespace.items())
    return [name for name, value in found if is_a(value, type) and origins.is_notebook_code(value) and is_light(value)]

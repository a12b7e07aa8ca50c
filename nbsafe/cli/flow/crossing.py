"""The definitions and handles that a loader would hand to its workers."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from nbsafe.checks.subject import CROSSING
from nbsafe.cli.flow.values import (
    Class,
    Collection,
    Definition,
    Function,
    Handle,
    Instance,
    Method,
    Value,
    options,
)
from nbsafe.history.statements import bound_names

_CHOOSES_ITS_STATE = ("__getstate__", "__reduce__", "__reduce_ex__")
_RUN_BY_WORKERS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__")


class Crossing(NamedTuple):
    path: str
    value: Value
    # False for what code only names. That is not pickled by itself, but a worker needs it all the same.
    is_pickled: bool = True


def crossing(loader: Instance) -> Iterator[Crossing]:
    """Each by its shortest path."""
    queue = deque(Crossing(f".{name}", loader.attributes[name]) for name in CROSSING if name in loader.attributes)
    seen: set[tuple[Value, bool]] = set()
    while queue:
        path, held, is_pickled = queue.popleft()
        for value in options(held):
            if (value, is_pickled) in seen:
                continue
            seen.add((value, is_pickled))
            if isinstance(value, Handle) or (is_pickled and isinstance(value, Definition)):
                yield Crossing(path, value, is_pickled)
            queue.extend(Crossing(path + step, part, is_pickled) for step, part in _held_by(value))
            queue.extend(Crossing(path + step, part, False) for step, part in _named_by(value))


def _held_by(value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value, Collection):
        is_keyed = value.is_exact or value.is_mapping
        yield from ((f"[{key!r}]" if is_keyed else "[...]", item) for key, item in value.items.items())
    elif isinstance(value, Method) and value.function:
        yield ".__self__", value.receiver
    elif isinstance(value, Instance):
        yield "", value.cls
        if not (isinstance(value.cls, Class) and any(map(value.cls.member, _CHOOSES_ITS_STATE))):
            for name, held in value.attributes.items():
                yield f".{name}" if isinstance(name, str) else f"[{name}]", held


def _named_by(value: Value) -> Iterator[tuple[str, Value]]:
    if isinstance(value, Function):
        yield from ((f" -> {name}", named) for name, named in outer_values(value))
    elif isinstance(value, Method) and value.function:
        yield "", value.function
    elif isinstance(value, Instance) and isinstance(value.cls, Class):
        # Only what a worker would call: a log that `__init__` alone writes to is of no concern.
        names = list(_RUN_BY_WORKERS)
        for name in names:
            if (member := value.cls.member(name)) and name not in value.attributes:
                yield f".{name}", member
                if isinstance(member, Function):
                    used = [node.attr for node in ast.walk(member.node) if isinstance(node, ast.Attribute)]
                    names += [name for name in dict.fromkeys(used) if name not in names]


def outer_values(function: Function) -> Iterator[tuple[str, Value]]:
    """The globals and enclosing functions' variables that a function reads."""
    nodes = list(ast.walk(function.node))
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if node is not function.node and isinstance(node, (ast.Name, ast.alias, ast.FunctionDef, ast.ClassDef)):
            local.update(bound_names(node))
    for name in dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node.id not in local):
        if value := function.scope.find(name):
            yield name, value

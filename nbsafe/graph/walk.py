"""Everything that a worker could reach from some objects, each with its path, found without running user code."""

from __future__ import annotations

import collections
import contextlib
import itertools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbsafe import introspect, origins
from nbsafe.graph import kinds
from nbsafe.graph.edges import Edge, Step, attributes, contents, is_flat, is_object_array
from nbsafe.introspect import MISSING, SCALAR_IDS, class_attribute, class_dict, code_names, instance_dict, is_a
from nbsafe.origins import notebook

_SAMPLE = 96
_MOST_NODES = 4000
_LONGEST_PATH = 16
# These run when an object is made or shown, which a worker that is handed the object does not do.
_NOT_ON_INSTANCES = frozenset({"__init__", "__post_init__", "__init_subclass__", "__repr__", "__str__", "__del__"})
_OWN_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class Node:
    """An object and how it was reached.

    `is_dormant`: only through a method that no code seems to call in a worker.
    `is_guarded`: behind a `__getstate__` or in a module's state, so that pickling may never meet it.
    """

    __slots__ = ("is_dormant", "is_guarded", "label", "obj", "parent", "step")

    def __init__(self, obj: Any, parent: Node | None, step: Step, label: Any, is_guarded: bool = False) -> None:
        self.obj, self.parent, self.step, self.label = obj, parent, step, label
        self.is_guarded: bool = is_guarded or (parent is not None and parent.is_guarded)
        self.is_dormant: bool = parent is not None and parent.is_dormant

    def lineage(self) -> Iterator[Node]:
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    @property
    def path(self) -> str:
        parts: list[str] = []
        ending = ""
        for node in self.lineage():
            if node.step == "closure" and not ending:
                ending, parts = _joined([*parts, node.label]) + " in the closure of ", []
            elif node.step == "global":
                return ending + _joined([*parts, f"global {node.label}"])
            else:
                parts.append(step_text(node.step, node.label))
        return ending + _joined(parts)


def step_text(step: Step, label: Any) -> str:
    if step == "item":
        text = repr(label) if introspect.is_scalar(label) else f"<{introspect.short_name(label)}>"
        return f"[{text if len(text) < 40 else text[:36] + '...'}]"
    return {"root": str(label), "attribute": f".{label}", "member": f".{label}", "key": ".keys()"}.get(step, "")


def _joined(reversed_parts: list[str]) -> str:
    parts = [part for part in reversed(reversed_parts) if part]
    half = _LONGEST_PATH // 2
    return "".join(parts if len(parts) <= _LONGEST_PATH else [*parts[:half], "...", *parts[-half:]])


@dataclass
class Reach:
    nodes: list[Node] = field(default_factory=list)
    # The user's functions that may run in a worker, and every name and short string in their code.
    live_functions: list[types.FunctionType] = field(default_factory=list)
    live_words: set[str] = field(default_factory=set)
    live_globals: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Kind:
    is_opaque: bool
    is_users: bool
    has_own_pickling: bool


def walk(
    roots: Mapping[str, object],
    is_opaque: Callable[[type], bool],
    *,
    exhaustive: bool = False,
    follow_code: bool = True,
) -> Reach:
    """Breadth first. Unless `exhaustive`, large containers are sampled and the walk has a budget."""
    return _Walker(is_opaque, exhaustive, follow_code).run(roots)


class _Walker:
    def __init__(self, is_opaque: Callable[[type], bool], exhaustive: bool, follow_code: bool) -> None:
        self._is_opaque = is_opaque
        self._exhaustive, self._follow_code = exhaustive, follow_code
        self._reach = Reach()
        self._seen: dict[int, Node] = {}
        self._queue: collections.deque[Node] = collections.deque()
        self._sleeping: dict[str, list[Node]] = {}
        self._kinds: dict[int, _Kind] = {}
        self._of_the_process = kinds.of_the_process()

    def run(self, roots: Mapping[str, object]) -> Reach:
        for label, root in roots.items():
            self._add(Node(root, None, "root", label))
        self._drain()
        while self._sleeping:
            for node in self._sleeping.popitem()[1]:
                node.is_dormant = True
                self._add(node)
            self._drain()
        return self._reach

    def _add(self, node: Node) -> None:
        obj = node.obj
        if id(type(obj)) in SCALAR_IDS or id(obj) in self._of_the_process:
            return
        if node.step != "class" and is_a(obj, type) and not node.is_dormant:
            self._wake(("__init__", "__post_init__"), of=obj)
        earlier = self._seen.get(id(obj))
        if earlier is None or (earlier.is_guarded and not node.is_guarded and not node.is_dormant):
            self._seen[id(obj)] = node
            self._queue.append(node)

    def _wake(self, names: Iterable[str], of: type | None = None) -> None:
        for name in names:
            if of is not None:
                self._reach.live_words.update(f"{name} of {id(base)}" for base in introspect.mro(of))
                woken = [n for base in introspect.mro(of) for n in self._sleeping.pop(f"{name} of {id(base)}", ())]
            else:
                woken = self._sleeping.pop(name, [])
            for node in woken:
                self._add(node)

    def _drain(self) -> None:
        while self._queue:
            if not self._exhaustive and len(self._reach.nodes) >= _MOST_NODES:
                self._queue.clear()
                return
            node = self._queue.popleft()
            self._reach.nodes.append(node)
            with contextlib.suppress(RuntimeError):  # another thread changed a container under us
                self._visit(node)

    def _visit(self, node: Node) -> None:
        obj = node.obj
        if type(obj) is types.FunctionType:
            self._visit_function(node, obj)
        elif is_a(obj, type):
            self._visit_class(node, obj)
        elif is_a(obj, types.ModuleType):
            return
        else:
            kind = self._kind(type(obj))
            if kind.is_users:
                self._add(Node(type(obj), node, "class", None))
            if not kind.is_opaque or is_object_array(obj):
                for step, label, child in self._children(obj):
                    if not is_flat(child):
                        self._add(Node(child, node, step, label, kind.has_own_pickling and step == "attribute"))

    def _children(self, obj: object) -> Iterator[Edge]:
        edges, _ = contents(obj, None if self._exhaustive else _SAMPLE)
        return itertools.chain(edges, attributes(obj))

    def _kind(self, cls: type) -> _Kind:
        if id(cls) not in self._kinds:
            own_pickling = any(
                type(hook := class_attribute(cls, name)) is types.FunctionType
                and hook.__qualname__ != "Module.__getstate__"
                for name in _OWN_PICKLING
            )
            self._kinds[id(cls)] = _Kind(self._is_opaque(cls), origins.is_users_code(cls), own_pickling)
        return self._kinds[id(cls)]

    def _visit_class(self, node: Node, cls: type) -> None:
        if not self._follow_code or not origins.is_users_code(cls):
            return
        is_imported = not origins.is_notebook_code(cls)
        library_bases = [base for base in introspect.mro(cls) if not origins.is_users_code(base)]
        for base in (*introspect.type_field(cls, "__bases__"), type(cls)):
            self._add(Node(base, node, "class", None))
        for name, member in list(class_dict(cls).items()):
            child = Node(member, node, "member", name, is_imported)
            if not introspect.functions_in(member):
                if not (name.startswith("_") and name.endswith("_")) and name != "_abc_impl":
                    self._add(child)
                continue
            key = f"{name} of {id(cls)}" if name in _NOT_ON_INSTANCES else name
            is_called_by_others = name.startswith("__") or any(name in class_dict(base) for base in library_bases)
            if node.is_dormant or key in self._reach.live_words or (is_called_by_others and key == name):
                self._add(child)
            else:
                self._sleeping.setdefault(key, []).append(child)

    def _visit_function(self, node: Node, function: types.FunctionType) -> None:
        is_users = origins.is_users_code(function)
        if not is_users and "<" not in function.__code__.co_qualname:
            return
        is_imported = not origins.is_notebook_code(function) and "<" not in function.__qualname__
        if is_imported and not is_users:
            return
        for name, value in introspect.closure(function):
            self._add(Node(value, node, "class" if name == "__class__" else "closure", name, is_imported))
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._add(Node(value, node, "closure", "a default argument", is_imported))
        for step, label, value in attributes(function):
            self._add(Node(value, node, step, label, is_imported))
        if not is_users or not self._follow_code:
            return
        names, is_notebook = code_names(function.__code__), function.__globals__ is notebook.namespace
        if not node.is_dormant:
            self._reach.live_functions.append(function)
            self._reach.live_words |= names.words
            self._reach.live_globals.update(names.global_reads if is_notebook else ())
            self._wake(names.words & self._sleeping.keys())
        for name in names.global_reads:
            value = function.__globals__.get(name, MISSING)
            if value is not MISSING:
                self._add(Node(value, node, "global", name, not is_notebook))
            if is_a(value, types.ModuleType) and origins.is_own_module(str(instance_dict(value).get("__name__"))):
                for word in names.words & instance_dict(value).keys():
                    self._add(Node(instance_dict(value)[word], node, "global", f"{name}.{word}", True))
